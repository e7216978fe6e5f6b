"""cloudpickle, for this host's own processes, with the global generators kept global."""

import io
import pickle
import sys
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from lagrad.errors import BadInput
from lagrad.problems import generators


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Otherwise `from random import gauss` would arrive bound to a copy, which nothing seeds."""

    def reducer_override(self, thing: Any) -> Any:
        for place, generator in enumerate(generators.GLOBAL):
            if thing is generator:
                return generators.global_generator, (place,)
        return super().reducer_override(thing)


def dumps(thing: object) -> bytes:
    Pickler(file := io.BytesIO()).dump(thing)
    return file.getvalue()


def save(work: object, file: Path) -> None:
    """torch's format keeps tensors' sharing and can be mapped; cloudpickle takes lambdas and classes."""
    from torch.utils.serialization import config

    try:
        with config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            torch.save(work, file, pickle_module=sys.modules[__name__], pickle_protocol=5)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise BadInput(f"the problem or algorithm cannot be sent to a worker process: {error}") from None


def load(file: Path) -> Any:
    return torch.load(file, "cpu", weights_only=False, mmap=True)
