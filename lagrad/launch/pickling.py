"""cloudpickle, for this host's own processes, with the global generators kept global."""

import io
from typing import Any

import cloudpickle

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
