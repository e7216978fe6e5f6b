"""The recorded result of a run that has finished: to return it again, or to compare a replay with it."""

import math

import safetensors.torch
import torch

from lagrad import records
from lagrad.errors import BadInput
from lagrad.launch.checked import Launch
from lagrad.launch.result import Result, plain_name
from lagrad.problems import Problem, flat
from lagrad.problems.buffers import ModuleBuffers
from lagrad.records import Record
from lagrad.runtime.storage import digest
from lagrad.workers.task import Tensors

ENDINGS = ("max_calls", "max_seconds", "target_loss", "target_accuracy", "target_gap")


def is_finished(launch: Launch, record: Record) -> bool:
    """Whether the recorded run has come to the very end that `launch` asks for."""
    summary, settings, options = record.summary, record.settings, launch.options
    if summary is None or summary["stopped"] in ("diverged", "failed") or options.steps != settings.steps:
        return False
    return all(getattr(options, name) == settings.options.get(name) for name in ENDINGS)


def recorded_result(record: Record, problem: Problem) -> Result:
    """The result that the folder holds, with the point and the buffers read from its model."""
    summary, weights = record.summary or {}, _recorded_weights(record)
    x, buffers, exact = weights.get("x"), problem.read_buffers(), True
    if (model := problem.model_at(problem.initial(), buffers)) is not None:
        for name, tensor in model.state_dict().items():
            if (saved := weights.get(plain_name(name))) is not None and tensor.layout == torch.strided:
                tensor.copy_(saved)
        x, saved_buffers = flat.flatten(model), ModuleBuffers(model)
        with flat.in_mode(model, training=True):  # frozen weights too, which `forward` may have updated
            buffers = {
                name: values.cpu() for name, values in saved_buffers.read(saved_buffers.groups).items()
            }
        # A model of mixed dtypes is saved with fewer bits than its point had.
        exact = all(parameter.dtype == x.dtype for parameter in flat.trainable(model).values())
    if x is None or (exact and digest(x) != summary["digest"]):
        raise BadInput(
            f"{record.folder} has finished, but its {records.MODEL} does not have the recorded digest: "
            "`lagrad replay` with --out makes it again"
        )
    return Result(x, summary, record.metrics(), record.folder, buffers, problem)


def compare_replay(record: Record, result: Result) -> None:
    """Add to a replay's summary how far it is from the recorded model, with a warning if it is not equal."""
    recorded = (record.summary or {})["digest"]
    facts = result.summary["replay"] = {"recorded_digest": recorded, "distance": 0.0}
    if result.summary["digest"] == recorded:
        return
    try:
        distance, norm = _distance(result.weights(), _recorded_weights(record))
        facts["distance"] = distance
        how_far = f"the model is at distance {distance:.3g} from the recorded one, whose norm is {norm:.3g}"
    except BadInput as error:
        facts["distance"], how_far = None, f"the distance to the recorded model is unknown ({error})"
    result.summary["warnings"].append(
        f"the digest differs from the recorded {recorded}, and {how_far}: "
        "the code, lagrad's own arithmetic, the data, the hardware or the back end has changed"
    )


def _distance(weights: Tensors, recorded: Tensors) -> tuple[float, float]:
    """The Euclidean distance over the finite float entries of two state dicts, and the norm of the second."""
    distances, norms = [], []
    for name, tensor in weights.items():
        if (other := recorded.get(plain_name(name))) is None or other.shape != tensor.shape:
            raise BadInput(f"its {name} is missing or has another shape")
        if tensor.is_floating_point() or tensor.is_complex():
            wide, finite = torch.promote_types(other.dtype, torch.float64), other.isfinite()
            distances.append(float((tensor.to(wide) - other)[finite].norm()))
            norms.append(float(other.to(wide)[finite].norm()))
    return math.hypot(*distances), math.hypot(*norms)


def _recorded_weights(record: Record) -> Tensors:
    path = record.folder / records.MODEL
    try:
        return {
            plain_name(name): tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()
        }
    except (OSError, safetensors.SafetensorError) as error:
        raise BadInput(f"cannot read {path}: {error}") from None
