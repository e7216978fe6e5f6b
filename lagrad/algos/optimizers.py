"""Any `torch.optim` optimiser as the step of an algorithm, with state that checkpoints can hold."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from lagrad import specs
from lagrad.algos.base import Algorithm, Setting, State, move
from lagrad.algos.precision import is_half, wide
from lagrad.errors import BadInput, check_choice, check_number, without_numpy
from lagrad.problems.base import Parameter

Kind = Callable[..., torch.optim.Optimizer]
Schedule = Callable[[torch.optim.Optimizer], LRScheduler]

_NAMED: dict[str, Kind] = {
    name.lower(): kind
    for name, kind in sorted(vars(torch.optim).items())
    if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
}

_FUSED = (torch.optim.Adam, torch.optim.AdamW)


class Optimizer:
    """A recipe for a `torch.optim` optimiser, which is built where the steps are taken.

    `kind` is the class or its name, and `options` are its keyword arguments. `groups` maps patterns of
    parameter names to options of their own; the first match counts. `schedule` makes a step-size
    schedule from the optimiser, and advances with each step. `clip` bounds the whole gradient's norm.

    Wherever one is expected, its text will do:

    >>> Optimizer(torch.optim.AdamW, betas=(0.9, 0.95), clip=1.0)
    adamw(betas=[0.9,0.95],clip=1.0)
    """

    def __init__(
        self,
        kind: Kind | str,
        *,
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        schedule: Schedule | None = None,
        clip: float | None = None,
        **options: Any,
    ) -> None:
        if isinstance(kind, str):
            check_choice("optimizer", kind.lower(), _NAMED)
            kind = _NAMED[kind.lower()]
        if not callable(kind):
            raise BadInput(f"an optimizer is a class, such as torch.optim.AdamW, not a {type(kind).__name__}")
        if schedule is not None and not callable(schedule):
            raise BadInput("schedule must be a function of the optimizer, and a spec cannot hold one")
        groups = groups or {}
        if not isinstance(groups, Mapping) or not all(isinstance(g, Mapping) for g in groups.values()):
            raise BadInput("groups must map name patterns to options, as in {'*.bias': {'weight_decay': 0}}")
        check_number("clip", clip)
        self.kind, self.groups, self.schedule, self.clip = kind, groups, schedule, clip
        self.options = options

    @classmethod
    def of(cls, given: "Optimizer | Kind | str") -> "Optimizer":
        """The recipe for a class, or for text such as "sgd(momentum=0.9)"."""
        if isinstance(given, Optimizer):
            return given
        if isinstance(given, str) and (call := re.fullmatch(r"(\w+)\((.*)\)", given.strip())):
            return cls(call[1], **specs.parse_fields(call[2]))
        return cls(given)

    def __repr__(self) -> str:
        groups = [specs.as_call(pattern, options) for pattern, options in self.groups.items()]
        extras = {"groups": groups or None, "schedule": self.schedule, "clip": self.clip}
        fields = dict(sorted(self.options.items())) | {k: v for k, v in extras.items() if v is not None}
        text = specs.as_call(getattr(self.kind, "__name__", type(self.kind).__name__).lower(), fields)
        return re.sub(r" at 0x[0-9a-f]+", "", text)  # hosts compare this text, and addresses differ

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimizer) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.kind)

    def step_size(self, name: str, given: float | None, sgd: float | None) -> float | None:
        """The algorithm's setting `name`, or else the option `lr`, or else a default: for SGD, `sgd`."""
        own: float | None = self.options.get("lr")
        if given is not None and own not in (None, given):
            raise BadInput(f"{name} is {given}, but the optimizer says lr={own}: give only one")
        if self.kind is torch.optim.SGD:
            return given or own or sgd
        default = getattr(inspect.signature(self.kind).parameters.get("lr"), "default", None)
        return given or own or (default if isinstance(default, float) else None)

    def rehearse(self, layout: Sequence[Parameter], lr: float) -> None:
        """Take a step on a miniature of the model, so that a bad recipe is refused before the run starts."""
        try:
            self._miniature(layout, lr).step(*torch.ones(2, len(layout)))
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadInput(f"cannot use the optimizer {self}: {' '.join(str(error).split())}") from None

    def schedule_settings(self, layout: Sequence[Parameter]) -> str:
        """Those that a checkpoint would restore, such as `T_max`, over whatever `schedule` says by then."""
        schedule = self._miniature(layout, 1.0).schedule
        return f"{type(schedule).__name__} {_settings_in(schedule.state_dict())}" if schedule else ""

    def _miniature(self, layout: Sequence[Parameter], lr: float) -> "_Running":
        ones = [(1,) * len(parameter.shape) for parameter in layout]
        miniature = [Parameter(p.name, i, ones[i], ones[i]) for i, p in enumerate(layout)]
        return _Running(self, miniature, torch.ones(len(layout)), lr, saved=None)

    def step(
        self, holder: State, setting: Setting, x: Tensor, grad: Tensor, lr: float, skips: bool = True
    ) -> None:
        """Step and project `x` in place, using up `grad`. The optimiser lives in `holder.optimizer`.

        It steps a float32 copy of a half-precision `x`, so that its momenta are float32 too. If it `skips`,
        the parameters that the runtime has noted in `holder` as unused get no `grad`, as in a plain loop.
        """
        running, point = getattr(holder, "optimizer", None), wide(x)
        if not isinstance(running, _Running):  # the first step, or the first after a checkpoint was loaded
            running = holder.optimizer = _Running(self, setting.layout, point, lr, saved=running)
        running.step(point, wide(grad), getattr(holder, "_unused", ()) if skips else ())
        setting.project(point)
        if is_half(x):
            x.copy_(point)


def _settings_in(state: Any) -> Any:
    if isinstance(state, Mapping):
        named = {str(key): value for key, value in state.items()}
        kept = sorted(key for key in named if key in ("_schedulers", "_milestones") or key[:1] != "_")
        return {key: _settings_in(named[key]) for key in kept}
    if isinstance(state, list | tuple):
        return list(map(_settings_in, state))
    state = without_numpy(state)
    return state if isinstance(state, int | float | str | list) else None


class _Running:
    """A live optimiser. Its parameters are views of whichever flat vector it is stepping."""

    def __init__(
        self,
        recipe: Optimizer,
        layout: Sequence[Parameter],
        x: Tensor,
        lr: float,
        saved: dict[str, Any] | None,
    ) -> None:
        self.layout, self.clip = layout, recipe.clip
        self.parameters = [parameter.view(x).data for parameter in layout]  # later steps leave no mark on x
        options = recipe.options | {"lr": lr}
        if recipe.kind in _FUSED and x.is_floating_point() and "foreach" not in options:
            options.setdefault("fused", True)  # one pass over the parameters in place of seven
        self.optimizer = recipe.kind(self._grouped(recipe.groups), **options)
        for group in recipe.groups.values():
            for name in group:
                check_choice("option of a group", name, self.optimizer.defaults)
        self.schedule = recipe.schedule(self.optimizer) if recipe.schedule else None
        if recipe.schedule and not isinstance(self.schedule, LRScheduler):
            raise BadInput("schedule must make a torch.optim.lr_scheduler object from the optimizer")
        if saved:
            self._load(saved)

    def step(self, x: Tensor, grad: Tensor, unused: Collection[int] = ()) -> None:
        for tensor, parameter in zip(self.parameters, self.layout, strict=True):
            tensor.data = parameter.view(x)
            tensor.grad = parameter.view(grad)
        for place in unused:
            self.parameters[place].grad = None
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, self.clip)
        self.optimizer.step()
        if self.schedule:
            self.schedule.step()
        nothing = x.new_empty(0)
        for tensor in self.parameters:  # let go of both vectors, which may belong to a pool
            tensor.grad, tensor.data = None, nothing

    def state_dict(self) -> dict[str, Any]:
        schedule = self.schedule.state_dict() if self.schedule else None
        return {"optimizer": self.optimizer.state_dict(), "schedule": schedule}

    def _load(self, saved: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(saved["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(saved["schedule"])
        # Rounding depends on dtypes, which loading changes, and on strides, which a checkpoint does not keep.
        tensors = [tensor for group in self.optimizer.param_groups for tensor in group["params"]]
        for index, values in saved["optimizer"]["state"].items():
            loaded = self.optimizer.state[tensors[index]]
            for name, value in values.items():
                if isinstance(value, Tensor):
                    like = tensors[index] if value.shape == tensors[index].shape else value
                    dtype = torch.float32 if is_half(value) and like.dtype == torch.float32 else value.dtype
                    loaded[name] = torch.empty_like(like, dtype=dtype, device=value.device).copy_(value)

    def _grouped(self, groups: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
        left = {
            parameter.name: tensor for parameter, tensor in zip(self.layout, self.parameters, strict=True)
        }
        grouped = []
        for pattern, options in groups.items():
            matches = [left.pop(name) for name in list(left) if fnmatchcase(name, pattern)]
            if not matches:
                raise BadInput(f"group {pattern!r} matches no parameter (free: {', '.join(list(left)[:8])})")
            grouped.append({**options, "params": matches})
        return [*grouped, {"params": list(left.values())}] if left else grouped


@dataclass(frozen=True)
class Descent(Algorithm):
    """An algorithm that steps against gradients: by `lr` times the gradient, or as `optimizer` does."""

    lr: float | None = None
    optimizer: Optimizer | str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_number("lr", self.lr)
        settle_optimizer(self, "optimizer", "lr")

    def check_optimizer(self, setting: Setting) -> None:
        if isinstance(self.optimizer, Optimizer):
            self.optimizer.rehearse(setting.layout, self.lr or 1.0)

    def descend(self, state: State, grad: Tensor, scale: float = 1.0) -> None:
        """One projected step of `state.x` against `scale * grad`, which it uses up."""
        assert self.lr is not None
        if isinstance(self.optimizer, Optimizer):
            scaled = grad if scale == 1 else wide(grad).mul_(scale)
            # A negative scale is for a displacement, which every parameter has.
            self.optimizer.step(state, state.setting, state.x, scaled, self.lr, skips=scale > 0)
        else:
            move(state, grad, -self.lr * scale)

    def foresee(self, state: State, grad: Tensor, scale: float) -> Tensor:
        """The point that `descend` would reach, in float32 at least. It changes none of its arguments."""
        trial = State(x=wide(state.x).clone(), setting=state.setting)
        if running := getattr(state, "optimizer", None):
            trial.optimizer = copy.deepcopy(
                running.state_dict() if isinstance(running, _Running) else running
            )
        self.descend(trial, grad.clone(), scale)
        reached: Tensor = trial.x
        return reached


def settle_optimizer(algorithm: Algorithm, optimizer: str, lr: str, sgd: float | None = None) -> None:
    """Make the field `optimizer` a recipe, and fill the field `lr` from it.

    This happens at construction, because a problem's default step size suits only SGD.
    """
    if (given := getattr(algorithm, optimizer)) is not None:
        recipe = Optimizer.of(given)
        object.__setattr__(algorithm, optimizer, recipe)
        object.__setattr__(algorithm, lr, recipe.step_size(lr, getattr(algorithm, lr), sgd))
        check_number(lr, getattr(algorithm, lr))
