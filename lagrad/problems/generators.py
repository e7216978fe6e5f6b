"""Seed the random generators that the user's own objects hold, such as `rng = np.random.default_rng(0)`.

Each worker gets a copy of one. Left alone, the copies would all draw the same numbers, whatever the seed.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lagrad.problems.reach import Generator, Reach
from lagrad.problems.sample import Sample

GLOBAL = (vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator)


def global_generator(place: int) -> Generator:
    generator: Generator = GLOBAL[place]
    return generator


def within(reach: Reach) -> list[Generator]:
    """The generators that can be seeded, other than the global ones."""
    return [
        generator
        for generator in reach.of_type(Generator)
        if not isinstance(generator, random.SystemRandom) and all(generator is not known for known in GLOBAL)
    ]


def seed(generators: Sequence[Generator], sample: Sample) -> None:
    for place, generator in enumerate(generators):
        word = sample.word(f"own generator {place}")
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(word).state
        elif isinstance(generator, np.random.RandomState):
            fresh = np.random.RandomState(type(generator._bit_generator)(word))
            generator.set_state(fresh.get_state(legacy=False))
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(word)
        else:
            generator.seed(word)


def get_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.getstate()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
