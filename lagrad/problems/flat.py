"""A module as a function of one flat vector."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems import factored
from lagrad.problems.base import Buffers, Parameter
from lagrad.problems.factored import Factors, Gradient


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """What the flat vector holds: tied parameters once, and no frozen ones."""
    found = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not found:
        raise BadInput("the model has no trainable parameters")
    for name, p in found.items():
        if nn.parameter.is_lazy(p) or p.is_meta:
            raise BadInput(f"parameter {name} has no values yet: load it, or call a lazy model once")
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
    clone = _copy(model, Tensor.clone, Tensor.clone)
    for place, p in zip(layout_of(model), trainable(clone).values(), strict=True):
        p.detach().copy_(place.view(x))
    FlatBuffers(clone).write(buffers)
    return clone


def check_loss(loss: object) -> Tensor:
    """`loss`, if it is one number with a gradient."""
    if not isinstance(loss, Tensor):
        raise BadInput(f"the loss must be a tensor, not a {type(loss).__name__}")
    if loss.numel() != 1:
        raise BadInput(f"the loss must be one number, not of shape {tuple(loss.shape)}: take its mean")
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise BadInput("the loss has no gradient: it is detached, or uses no trainable parameter")
    return loss


class FlatBuffers:
    """A module's buffers as one flat tensor for each dtype."""

    def __init__(self, module: nn.Module) -> None:
        # By owner and name, because `forward` may put another tensor in a buffer's place.
        self._groups: dict[str, list[tuple[nn.Module, str, Tensor]]] = {}
        for owner in module.modules():
            for name, home in owner.named_buffers(recurse=False, remove_duplicate=False):
                group = self._groups.setdefault(str(home.dtype).removeprefix("torch."), [])
                group.append((owner, name, home))

    def read(self) -> Buffers:
        return {key: torch.cat([_current(*entry) for entry in group]) for key, group in self._groups.items()}

    def write(self, buffers: Buffers) -> None:
        for key, flat in buffers.items():
            group = self._groups[key]
            pieces = flat.split([home.numel() for _, _, home in group])
            for (owner, name, home), piece in zip(group, pieces, strict=True):
                owner._buffers[name] = home.detach_().copy_(piece.view(home.shape))


def _current(owner: nn.Module, name: str, home: Tensor) -> Tensor:
    now = owner._buffers[name]
    if now is None or now.numel() != home.numel():
        raise BadInput(f"buffer {name} of {type(owner).__name__} changed its size, so it cannot be shared")
    return now.detach().reshape(-1).to(home)


class FlatModule:
    """A private copy of a module that owns no parameters: each call borrows them from a flat vector.

    Frozen parameters share the original's memory, so a hundred copies cost little more than one.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        def stand_in(p: Tensor) -> Tensor:
            if p.requires_grad:
                return p.new_zeros((), device=device).expand(p.shape)
            return p.to(device, copy=id(p) in renormed)

        embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        renormed = {id(m.weight) for m in embeddings if m.max_norm is not None}
        self.layout = layout_of(model)
        self.module = _copy(model, stand_in, lambda buffer: buffer.to(device, copy=True))
        if not self.module.training:  # as `from_pretrained` leaves it
            self.module.train()
        self.buffers = FlatBuffers(self.module)
        self._parameters = list(trainable(self.module).values())
        self._large = factored.large_weights(self.module, self._parameters, flat_dtype(model))
        self._stand_ins = [p.data for p in self._parameters]
        self._writes = any(id(p) in renormed for p in trainable(model).values())
        self._probed: set[bool] = set()
        self._recurrent = [m for m in self.module.modules() if isinstance(m, nn.RNNBase)]

    def gradients(
        self, x: Tensor, loss_of: Callable[[nn.Module], Tensor]
    ) -> tuple[float, Sequence[Gradient]]:
        """The loss at `x` in training mode, and its gradients: None for parameters that it did not use."""
        with self._at(x), torch.enable_grad():
            loss = check_loss(loss_of(self.module))
            return loss.item(), factored.gradients(loss, self._parameters, self._large)

    def hessian_times(self, x: Tensor, loss_of: Callable[[nn.Module], Tensor], vector: Tensor) -> Tensor:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        product = torch.zeros_like(x)
        with self._at(x), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):  # the fused ones derive once
            loss = check_loss(loss_of(self.module))
            gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True, create_graph=True)
            pairs = zip(self.layout, gradients, strict=True)
            slope = sum((g.to_dense() * place.view(vector)).sum() for place, g in pairs if g is not None)
            if isinstance(slope, Tensor) and slope.requires_grad:
                self.add(torch.autograd.grad(slope, self._parameters, allow_unused=True), product, 1.0)
        return product

    def write(self, gradients: Sequence[Gradient], out: Tensor) -> None:
        dense = []
        for place, gradient in zip(self.layout, gradients, strict=True):
            view = place.view(out)
            if gradient is None:
                view.zero_()
            elif isinstance(gradient, Factors):
                torch.mm(gradient.slopes.t(), gradient.inputs, out=view)
            elif gradient.is_sparse:
                view.zero_().add_(gradient)
            else:
                dense.append((view, gradient))
        if dense:
            torch._foreach_copy_([view for view, _ in dense], [gradient for _, gradient in dense])

    def add(self, gradients: Sequence[Gradient], out: Tensor, alpha: float) -> None:
        dense = []
        for place, gradient in zip(self.layout, gradients, strict=True):
            if isinstance(gradient, Factors):
                place.view(out).addmm_(gradient.slopes.t(), gradient.inputs, alpha=alpha)
            elif gradient is not None:
                dense.append((place.view(out), gradient))
        if dense:
            torch._foreach_add_(*zip(*dense, strict=True), alpha=alpha)

    @contextmanager
    def evaluating(self, x: Tensor) -> Iterator[nn.Module]:
        """The module at `x` in evaluation mode."""
        # Not `eval()`: some adapters override it to merge themselves into the frozen weights.
        training = [m for m in self.module.modules() if m.training]
        for m in training:
            m.training = False
        try:
            with self._at(x), torch.no_grad():
                yield self.module
        finally:
            for m in training:
                m.training = True

    @contextmanager
    def _at(self, x: Tensor) -> Iterator[None]:
        """Lend `x` to the module. It may be shared memory, so nothing may write to it or outlast the call."""
        # The first call in each mode runs on a copy-on-write clone, which shows whether `forward` writes.
        probing = self.module.training not in self._probed
        lent = x.clone() if probing or self._writes else x
        watched = torch._lazy_clone(lent) if probing else lent
        try:
            for p, place in zip(self._parameters, self.layout, strict=True):
                view = place.view(watched)
                p.data = view if p.dtype == x.dtype else view.to(p.dtype)
            for recurrent in self._recurrent:
                recurrent.flatten_parameters()  # cuDNN wants them in a block of its own
            yield
            if probing:
                self._probed.add(self.module.training)
                self._writes |= not torch._C._is_cow_tensor(watched)  # type: ignore[attr-defined]
        finally:
            for p, stand_in in zip(self._parameters, self._stand_ins, strict=True):
                p.data = stand_in


def _copy(
    model: nn.Module, parameter: Callable[[Tensor], Tensor], buffer: Callable[[Tensor], Tensor]
) -> nn.Module:
    """A deep copy of `model` whose tensors come from the two functions."""
    with torch.no_grad():
        memo: dict[int, Tensor] = {id(b): buffer(b).detach() for b in model.buffers()}
        for p in model.parameters():
            memo[id(p)] = nn.Parameter(parameter(p).detach(), p.requires_grad)
            vars(memo[id(p)]).update(vars(p))
    for module in model.modules():  # pruning and weight_norm leave computed tensors, which deepcopy refuses
        computed = (t for t in vars(module).values() if isinstance(t, Tensor) and not t.is_leaf)
        memo.update({id(t): t.detach() for t in computed})
    return copy.deepcopy(model, memo)
