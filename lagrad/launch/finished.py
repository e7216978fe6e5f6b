"""The recorded result of a run that has finished: to return it again, or to compare a replay with it."""

import math
from contextlib import suppress

import safetensors.torch
import torch
from torch import nn

from lagrad import records
from lagrad.errors import BadInput
from lagrad.launch.checked import Launch
from lagrad.launch.result import Result, plain_name
from lagrad.problems import Problem, flat
from lagrad.problems.buffers import Buffers, ModuleBuffers
from lagrad.records import Record
from lagrad.runtime import storage
from lagrad.runtime.journal import Folder
from lagrad.runtime.migration import migrated
from lagrad.workers.task import Tensors
from lagrad.workers.tree import Packed, pack, unpack

ENDINGS = ("max_calls", "max_seconds", "target_loss", "target_accuracy", "target_gap")


def is_finished(launch: Launch, record: Record) -> bool:
    """Whether the recorded run has come to the very end that `launch` asks for."""
    summary, settings, options = record.summary, record.settings, launch.options
    if summary is None or summary["stopped"] in ("diverged", "failed") or options.steps != settings.steps:
        return False
    return all(getattr(options, name) == settings.options.get(name) for name in ENDINGS)


def beyond_weights(result: Result, weights: Tensors, changed: Buffers) -> Packed | None:
    """What a state dict may not hold of a result: the buffers that changed, and if need be the point."""
    x = _point(result.problem, weights)
    lost = x is None or not torch.equal(x, result.x)  # as where a model of mixed dtypes has fewer bits
    return pack({"x": result.x if lost else None, "buffers": changed}) if lost or changed else None


def recorded_result(record: Record, problem: Problem, first_buffers: Buffers) -> Result:
    """The result that the folder holds."""
    summary, weights, path = record.summary or {}, _recorded_weights(record), record.folder / records.OUTPUT
    try:
        rest = unpack(storage.load(path)) if path.exists() else {"x": None, "buffers": {}}
    except storage.Damaged as error:
        raise BadInput(str(error)) from None
    x, exact = _point(problem, weights) if rest["x"] is None else rest["x"], True
    if record.settings.format == 1 and x is not None and problem.module is not None:
        rest["buffers"] = _buffers_of_format_1(record, problem.module, weights, first_buffers)
        exact = all(parameter.dtype == x.dtype for parameter in flat.trainable(problem.module).values())
    if x is None or (exact and storage.digest(x) != summary["digest"]):
        raise BadInput(
            f"{record.folder} has finished, but its {records.MODEL} does not have the recorded digest: "
            "`lagrad replay` with --out makes it again"
        )
    return Result(x, summary, record.metrics(), record.folder, first_buffers | rest["buffers"], problem)


def _point(problem: Problem, weights: Tensors) -> torch.Tensor | None:
    """The flat vector of these weights, or None if some are missing."""
    if problem.module is None:
        return weights.get("x")
    x = problem.initial()
    for place in problem.layout():
        if (saved := weights.get(plain_name(place.name))) is None or saved.shape != place.shape:
            return None
        place.view(x).copy_(saved)
    return x


def _buffers_of_format_1(record: Record, module: nn.Module, weights: Tensors, first: Buffers) -> Buffers:
    """Those of the state dict, and the others as the last checkpoint has them."""
    for path in Folder.checkpoints(record.folder)[:1]:
        with suppress(storage.Damaged):
            first = first | unpack(migrated(storage.load(path), module), copy=False)["buffers"]
    model = flat.unflatten(module, flat.flatten(module), first)
    for name, buffer in model.named_buffers():
        if buffer.layout == torch.strided:
            buffer.copy_(weights.get(plain_name(name), buffer))
    return {name: values.cpu() for name, values in ModuleBuffers(model).read().items()}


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
