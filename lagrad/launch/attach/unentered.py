"""Catch an `attach` without its `with`, after which each rank would train alone and never know."""

from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lagrad.errors import BadInput

_guards: WeakKeyDictionary[Optimizer, RemovableHandle] = WeakKeyDictionary()


def refuse_next_step(optimizer: Optimizer) -> None:
    if optimizer not in _guards:
        _guards[optimizer] = optimizer.register_step_pre_hook(_refuse)


def allow_steps(optimizer: Optimizer) -> None:
    if guard := _guards.pop(optimizer, None):
        guard.remove()


def _refuse(optimizer: Optimizer, *_: object) -> None:
    allow_steps(optimizer)
    raise BadInput("attach works only on a loop inside its block: write `with lagrad.attach(...) as job:`")
