"""A module as a function of one flat vector."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems import writes
from lagrad.problems.base import Parameter
from lagrad.problems.buffers import Buffers, ModuleBuffers, TrackedBuffers
from lagrad.problems.copying import copied
from lagrad.problems.reach import Opaque

Gradients = Sequence[Tensor | None]
"""One for each trainable parameter: None for those that the loss did not use."""

BINDING = "_lagrad_flat"


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """What the flat vector holds: tied parameters once, and no frozen ones."""
    found = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not found:
        raise BadInput("the model has no trainable parameters")
    for name, p in found.items():
        if nn.parameter.is_lazy(p) or p.is_meta:
            raise BadInput(f"parameter {name} has no values yet: load it, or call a lazy model once")
        if not writes.is_dense(p):
            raise BadInput(f"parameter {name} is not a plain dense tensor: freeze it, or make it one")
    return found


def layout_of(model: nn.Module) -> list[Parameter]:
    layout, offset = [], 0
    for name, p in trainable(model).items():
        dense = p if p.is_contiguous() else torch.empty_like(p)  # keeps channels_last
        layout.append(Parameter(name, offset, tuple(p.shape), dense.stride()))
        offset += p.numel()
    return layout


def flat_dtype(model: nn.Module) -> torch.dtype:
    return functools.reduce(torch.promote_types, {p.dtype for p in trainable(model).values()})


def flatten(model: nn.Module) -> Tensor:
    parameters = trainable(model).values()
    x = torch.empty(sum(p.numel() for p in parameters), dtype=flat_dtype(model), device="cpu")
    for place, p in zip(layout_of(model), parameters, strict=True):
        place.view(x).copy_(p.detach())
    return x


def unflatten(model: nn.Module, x: Tensor, buffers: Buffers) -> nn.Module:
    """An independent copy of `model`, on its devices and with its ties, that holds `x` and `buffers`."""
    clone = copied(model, independent=True)
    with in_mode(clone, training=True), torch.no_grad():
        for place, p in zip(layout_of(model), trainable(clone).values(), strict=True):
            p.copy_(place.view(x))
        ModuleBuffers(clone).write(buffers)
    return clone


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Switch modes and back by `train()` itself, which models override to clear caches or merge adapters."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(p, p.requires_grad) for p in model.parameters()]
    model.train(training)
    for p, learns in flags:  # the flat vector's layout rests on them
        p.requires_grad_(learns)
    try:
        yield
    finally:
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)
        for p, learns in flags:
            p.requires_grad_(learns)


def check_loss(loss: object) -> Tensor:
    """`loss`, if it is one number with a gradient."""
    if not isinstance(loss, Tensor):
        raise BadInput(f"the loss must be a tensor, not a {type(loss).__name__}")
    if loss.numel() != 1:
        raise BadInput(f"the loss must be one number, not of shape {tuple(loss.shape)}: take its mean")
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise BadInput("the loss has no gradient: it is detached, or uses no trainable parameter")
    return loss


class FlatModule(Opaque):
    """A module whose parameters are views of whichever flat vector it is called at.

    What `forward` writes to its weights therefore lands in that vector, as it would under an optimiser.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module
        self.layout = layout_of(module)
        self.parameters = list(trainable(module).values())
        self.buffers = TrackedBuffers(module, device)
        self.unused: frozenset[int] = frozenset()
        """The places in `layout` of the parameters that got no gradient in the last call."""
        self._recurrent = [m for m in module.modules() if isinstance(m, nn.RNNBase)]
        self._point: Tensor | None = None
        self._views: list[Tensor] = []
        if not module.training or any(type(m).train is not nn.Module.train for m in module.modules()):
            # A root in evaluation mode is as `from_pretrained` left it. A submodule was put there on purpose.
            resting = [m for m in module.modules() if module.training and not m.training]
            self._bind(flatten(module).to(device))
            module.train()
            for submodule in resting:
                submodule.eval()
            self.buffers.start_from(self.buffers.changed())

    @classmethod
    def of(cls, module: nn.Module, device: torch.device) -> "FlatModule":
        """The one for this module, which all the shards and helpers that use it share."""
        flat: FlatModule | None = vars(module).get(BINDING)
        if flat is None or flat.module is not module:
            flat = vars(module)[BINDING] = cls(module, device)
        return flat

    def gradients(self, x: Tensor, loss_of: Callable[[nn.Module], Tensor]) -> tuple[float, Gradients]:
        """The loss at `x` in training mode, and what its `backward()` leaves in each parameter's `grad`."""
        self._bind(x)
        try:
            with torch.enable_grad():
                loss = check_loss(loss_of(self.module))
                loss.backward()
            self._keep_writes()
            gradients = [p.grad for p in self.parameters]
            self.unused = frozenset([place for place, gradient in enumerate(gradients) if gradient is None])
            return loss.item(), gradients
        finally:
            self._clear()

    def hessian_times(self, x: Tensor, loss_of: Callable[[nn.Module], Tensor], vector: Tensor) -> Tensor:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        product = torch.zeros_like(x)
        self._bind(x.clone())
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):  # the fused kernels derive only once
            loss = check_loss(loss_of(self.module))
            gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True, create_graph=True)
            pairs = zip(self.layout, gradients, strict=True)
            slope = sum((g.to_dense() * place.view(vector)).sum() for place, g in pairs if g is not None)
            if isinstance(slope, Tensor) and slope.requires_grad:
                self.add(torch.autograd.grad(slope, self.parameters, allow_unused=True), product, 1.0)
        self._clear()
        return product

    def write(self, gradients: Gradients, out: Tensor) -> None:
        dense = []
        for place, gradient in zip(self.layout, gradients, strict=True):
            view = place.view(out)
            if gradient is None:
                view.zero_()
            elif gradient.is_sparse:
                view.zero_().add_(gradient)
            else:
                dense.append((view, gradient))
        if dense:
            torch._foreach_copy_([view for view, _ in dense], [gradient for _, gradient in dense])

    def add(self, gradients: Gradients, out: Tensor, alpha: float) -> None:
        views = self._views if out is self._point else [place.view(out) for place in self.layout]
        if pairs := [pair for pair in zip(views, gradients, strict=True) if pair[1] is not None]:
            torch._foreach_add_(*zip(*pairs, strict=True), alpha=alpha)

    @contextmanager
    def evaluating(self, x: Tensor) -> Iterator[Callable[[], None]]:
        """Put the module in evaluation mode, at a copy of `x`.

        It gives a function to call after each loss. An adversarial one, for example, trains the buffers.
        """

        def stay() -> None:
            if self.module.training:
                self.buffers.set(buffers)
                self.module.eval()

        self._bind(x.clone())
        buffers = self.buffers.changed()
        try:
            with in_mode(self.module, training=False):
                yield stay
        finally:
            self._clear()
            self._point, self._views = None, []
            for p in self.parameters:  # the copy need not take up memory until the next evaluation
                p.data = p.new_zeros(()).expand(p.shape)

    def _bind(self, x: Tensor) -> None:
        if x is not self._point:
            self._point, self._views = x, [place.view(x) for place in self.layout]
        dtype = x.dtype
        for p, view in zip(self.parameters, self._views, strict=True):
            p.data = view if p.dtype == dtype else view.to(p.dtype)
        for recurrent in self._recurrent:
            recurrent.flatten_parameters()  # cuDNN wants them in a block of its own

    def _keep_writes(self) -> None:
        """Carry into the vector what was written to parameters that were cast, or given other `.data`."""
        for place, p, view in zip(self.layout, self.parameters, self._views, strict=True):
            if p.is_set_to(view):
                continue
            if p.shape != view.shape:
                raise BadInput(f"parameter {place.name} changed its shape in a call: size it before the run")
            if not writes.same_values(now := p.detach(), given := view.to(p.dtype)):
                view.copy_(torch.where(writes.differing(now, given), now, view))

    def _clear(self) -> None:
        for p in self.parameters:
            p.grad = None
        torch.clear_autocast_cache()  # under an `autocast` around the run, it would keep these weights


class PlainModule(FlatModule):
    """The user's own module, used as a plain training loop would: weights are copied into its parameters."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__(module.to(device), device)

    def _bind(self, x: Tensor) -> None:
        for place, p in zip(self.layout, self.parameters, strict=True):
            p.data.copy_(place.view(x))

    def _keep_writes(self) -> None:
        pass
