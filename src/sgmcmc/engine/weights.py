"""A module's sampled parameters as one flat [chains, D] buffer of free numbers."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors, call_with
from sgmcmc.model.joint_prior import JointPrior

MOST_NUMBERS = 2**32  # Of all chains together.


class Weights:
    """While a run lasts, the module's parameters hold one chain's values: without constraints, views of its row."""

    def __init__(self, prior: JointPrior, chains: int = 1, temperature: float = 1.0) -> None:
        self.module, self.prior, self.temperature = prior.module, prior, temperature
        self.parameters = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        self._types = {name: p.dtype for name, p in self.parameters.items() if p.dtype != prior.start[name].dtype}
        _check_types({free.dtype for free in prior.start.values()})
        self.shapes = {name: free.shape for name, free in prior.start.items()}
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        if chains > 1 and chains * self.size > MOST_NUMBERS:
            raise SettingError(f"{chains:,} chains of {self.size:,} parameters are over {MOST_NUMBERS:,} numbers.")
        self._strides = [torch.empty_like(p, device="meta").stride() for p in self.parameters.values()]
        self.position = self.flattened(prior.start).repeat(chains, 1)
        stored = self.module.state_dict().keys()
        # A sparse buffer, such as a graph's edges, is data.
        buffers = {n: b for n, b in self.module.named_buffers() if n in stored and b.layout == torch.strided}
        self._buffer_names = list(buffers)
        self._buffers = {name: b.expand(chains, *b.shape).clone() for name, b in buffers.items() if chains > 1}
        self._first_row = self.views(self.position[0])

    def views(self, flat: Tensor) -> Tensors:
        """[..., D] as named free tensors [..., *shape]."""
        parts = flat.split(self.sizes, -1)
        return {
            name: part.view(*flat.shape[:-1], *shape) if shape else part.squeeze(-1)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def values(self, flat: Tensor) -> Tensors:
        """[..., D] as the module's tensors [..., *shape], on their own scale."""
        if self.prior.is_identity:
            return self.typed(self.views(flat))

        def of_row(row: Tensor) -> Tensors:
            return self.typed(self.prior.values(self.views(row.to(self.position.device)), density=False)[0])

        if flat.ndim == 1:
            return of_row(flat)
        found = _over_rows(of_row, flat.flatten(0, -2))
        return {name: tensor.unflatten(0, flat.shape[:-1]).to(flat.device) for name, tensor in found.items()}

    def typed(self, values: Tensors) -> Tensors:
        """In the module's own types: the inverse of `as_real`."""
        return values | {
            name: torch.complex(*values[name].unbind(-1)) if kind.is_complex else values[name].to(kind)
            for name, kind in self._types.items()
        }

    def start_at(self, values: Tensors) -> Tensor:
        """The position of a module's tensors. A value outside its prior's support is drawn afresh."""
        real = {name: as_real(values[name].detach().to(parameter)) for name, parameter in self.parameters.items()}
        return self.flattened(self.prior.inverse(real, redraw_invalid=True))

    def free(self, values: Tensors) -> Tensor:
        """The inverse of `values`, for tensors [rows, *shape]."""
        values = {name: as_real(values[name]) for name in self.shapes}
        if self.prior.is_identity:
            return torch.cat([values[name].reshape(len(values[name]), -1) for name in self.shapes], 1)
        on_device = {name: values[name].to(self.position) for name in self.shapes}
        return _over_rows(lambda row: self.flattened(self.prior.inverse(row)), on_device)

    def flattened(self, free: Tensors) -> Tensor:
        return torch.cat([free[name].detach().flatten() for name in self.shapes])

    def log_prior(self, row: Tensor) -> Tensor | float:
        """At one position, of all the priors that have no Gaussian form, the module's own included."""
        return self._values_and_log_prior(row)[1]

    def gather_gradient(
        self, row: Tensor, gradients: Sequence[Tensor | None], num_data: int, out: Tensor, factor: float = 1.0
    ) -> Tensor | float:
        """Write the gradient of factor · loss − `log_prior` / N, given the loss's gradient for each parameter.

        Returns what that prior adds to the loss.
        """
        parts = [
            torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            for parameter, gradient in zip(self.parameters.values(), gradients, strict=True)
        ]
        if self.prior.is_plain:
            torch.cat([(as_real(part) if self._types else part).flatten() for part in parts], out=out)
            if factor != 1:
                out.mul_(factor)
            return 0.0
        with torch.enable_grad():
            row = row.detach().requires_grad_()
            values, log_prior = self._values_and_log_prior(row)
            added = log_prior / -num_data + row.new_zeros(())
            outputs, seeds = [*values.values(), added], [*(part * factor for part in parts), torch.ones_like(added)]
            count = len(outputs) - (not added.requires_grad)
            out.copy_(torch.autograd.grad(outputs[:count], row, seeds[:count])[0])
        return added.detach()

    def tensor_means(self, flat: Tensor) -> Tensor:
        """[chains, D], with each tensor's numbers replaced by their mean."""
        return torch.cat([part.mean(1, keepdim=True).expand_as(part) for part in flat.split(self.sizes, 1)], 1)

    def buffers(self) -> Tensors:
        """Every chain's buffers, such as BatchNorm's statistics: [chains, *shape]."""
        return self._buffers or {name: self.module.get_buffer(name).unsqueeze(0) for name in self._buffer_names}

    def own_buffers(self) -> list[Tensor]:
        """The tensors of which `buffers` are views."""
        return list(self._buffers.values()) or [self.module.get_buffer(name) for name in self._buffer_names]

    def fixed(self) -> Tensors:
        """Frozen parameters, and the buffers."""
        frozen = {name: p for name, p in self.module.named_parameters() if name not in self.parameters}
        return frozen | {name: buffer[0] for name, buffer in self.buffers().items()}

    def bind(self, chain: int = 0, position: Tensor | None = None) -> None:
        """Point the module at one chain: at its own position, or at its row of another."""
        position = self.position if position is None else position
        kept = self.prior.is_identity and not self._types and chain == 0 and position is self.position
        values = self._first_row if kept else self.values(position[chain])
        for parameter, value in zip(self.parameters.values(), values.values(), strict=True):
            parameter.data = value
        for name, buffer in self._buffers.items():
            self.module.get_buffer(name).data = buffer[chain % len(buffer)]

    def keep_buffers(self, chain: int) -> None:
        """Take in the bound chain's buffers, where a forward pass has put new tensors in their place."""
        for name, buffer in self._buffers.items():
            buffer[chain % len(buffer)] = self.module.get_buffer(name).detach()

    def release(self, position: Tensor) -> None:
        """Leave the module at the first row of a position, with memory of its own."""
        self.bind(0, position)
        for parameter, stride in zip(self.parameters.values(), self._strides, strict=True):
            parameter.data = parameter.new_empty_strided(parameter.shape, stride).copy_(parameter.data)
            parameter.grad = None
        for name in self._buffers:
            self.module.get_buffer(name).data = self.module.get_buffer(name).clone()

    def _values_and_log_prior(self, row: Tensor) -> tuple[Tensors, Tensor | float]:
        values, density = self.prior.values(self.views(row), self.temperature)
        values = self.typed(values)
        return values, density + call_with(self.module, values, self.prior.own_log_prior)


def as_real(tensor: Tensor) -> Tensor:
    """As a chain holds it: a complex number as its two parts, and a half-precision one as float32."""
    return (
        torch.view_as_real(tensor.resolve_conj())
        if tensor.is_complex()
        else tensor.float()
        if tensor.element_size() < 4
        else tensor
    )


def joint_prior(module: nn.Module, make: Callable[[], JointPrior], takes_half: bool) -> JointPrior:
    """`make()`, which sees the sampled parameters `as_real`."""
    sampled = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if any(p.dtype == torch.complex128 for p in sampled.values()):
        raise SettingError("complex128 parameters cannot be stored. Use complex64, or pairs from torch.view_as_real.")
    others = {n: p for n, p in sampled.items() if p.is_complex() or (takes_half and p.element_size() < 4)}
    real = {name: as_real(parameter.detach()).requires_grad_() for name, parameter in others.items()}
    return call_with(module, real, make) if real else make()


def _over_rows(function: Callable[[Any], Any], rows: Any) -> Any:
    try:
        return torch.vmap(function)(rows)
    except RuntimeError:  # Not every prior's function can be batched; a real fault shows again below.
        count = len(tree_leaves(rows)[0])
        results = [function(tree_map(itemgetter(index), rows)) for index in range(count)]
        return tree_map(lambda *parts: torch.stack(parts), *results)


def _check_types(types: set[torch.dtype]) -> None:
    if len(types) > 1 or not types <= {torch.float32, torch.float64}:
        raise SettingError(
            f"The sampled parameters are {' and '.join(sorted(map(str, types)))}. They must be all float32 or "
            "all float64: half precision rounds the noise away. For speed use precision='bf16-mixed'."
        )
