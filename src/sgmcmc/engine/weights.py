"""A module's sampled parameters as one flat [chains, D] buffer."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.seeds import Seeds, preserved_randomness


class Weights:
    """While a run lasts, the module's parameters are views of one chain's row."""

    def __init__(self, module: nn.Module, chains: int = 1) -> None:
        self.module = module
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        types = {parameter.dtype for parameter in self.parameters.values()}
        if len(types) > 1 or not types <= {torch.float32, torch.float64}:
            raise SettingError(
                f"The sampled parameters are {' and '.join(sorted(map(str, types)))}. They must be all float32 or "
                "all float64: half precision rounds the noise away. For speed use precision='bf16-mixed'."
            )
        self.sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.size = sum(self.sizes)
        self._strides = [torch.empty_like(p, device="meta").stride() for p in self.parameters.values()]
        self.position = self._flattened().repeat(chains, 1)
        stored = module.state_dict().keys()
        self._buffer_names = [name for name, _ in module.named_buffers() if name in stored]
        shared = {name: module.get_buffer(name) for name in self._buffer_names if chains > 1}
        self._buffers = {name: buffer.expand(chains, *buffer.shape).clone() for name, buffer in shared.items()}
        self._rows = [list(self.views(row).values()) for row in self.position]

    def views(self, flat: Tensor) -> Tensors:
        """[..., D] as the named tensors [..., *shape]."""
        parts = flat.split(self.sizes, -1)
        return {
            name: part.view(*flat.shape[:-1], *parameter.shape) if parameter.ndim else part.squeeze(-1)
            for (name, parameter), part in zip(self.parameters.items(), parts, strict=True)
        }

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
        own = position is None or position is self.position
        views = self._rows[chain] if own else self.views(position[chain]).values()  # type: ignore[index]
        for parameter, view in zip(self.parameters.values(), views, strict=True):
            parameter.data = view
        for name, buffer in self._buffers.items():
            self.module.get_buffer(name).data = buffer[chain % len(buffer)]

    def keep_buffers(self, chain: int) -> None:
        """Take in the bound chain's buffers, where a forward pass has put new tensors in their place."""
        for name, buffer in self._buffers.items():
            buffer[chain % len(buffer)] = self.module.get_buffer(name).detach()

    def release(self) -> None:
        """Leave the module at the first chain's position, with memory of its own."""
        self.bind()
        for parameter, stride in zip(self.parameters.values(), self._strides, strict=True):
            parameter.data = parameter.new_empty_strided(parameter.shape, stride).copy_(parameter.data)
            parameter.grad = None
        for name in self._buffers:
            self.module.get_buffer(name).data = self.module.get_buffer(name).clone()

    def reinitialise(self, seed: int) -> None:
        """Give every chain but the first a fresh start, from the layers' own `reset_parameters`."""
        layers = [layer for layer in self.module.modules() if hasattr(layer, "reset_parameters")]
        seeds = Seeds(seed, "start")
        with preserved_randomness():
            torch.manual_seed(seeds[0])
            for chain in range(1, len(self.position)):
                self.bind(chain)
                for layer in reversed(layers):  # Containers come last, as they do in construction.
                    layer.reset_parameters()  # type: ignore[operator]
                self.position[chain] = self._flattened()
        self.bind()

    def _flattened(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters.values()])


def freeze_others(module: nn.Module, patterns: Sequence[str] | None) -> list[nn.Parameter]:
    """Freeze the parameters that match no pattern, and return them. Any name of a tied one counts."""
    if patterns is None:
        return []
    named = list(module.named_parameters(remove_duplicate=False))
    chosen = {id(parameter) for name, parameter in named if any(_matches(name, p) for p in patterns)}
    if isinstance(module, BayesianModule):  # Frozen, a noise level would stay at an arbitrary 1.
        chosen |= set(map(id, module.likelihood.parameters()))
    others = [p for p in module.parameters() if p.requires_grad and id(p) not in chosen]
    for parameter in others:
        parameter.requires_grad_(False)
    return others


def check_selection(module: nn.Module, patterns: Sequence[str] | None) -> None:
    names = [name for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad]
    for pattern in patterns or ["*"]:
        if not any(_matches(name, pattern) for name in names):
            known = [name for name, _ in module.named_parameters()]
            raise SettingError(
                f"parameters={pattern!r} matches no parameter that requires a gradient. "
                f"The module's last ones are: {', '.join(known[-6:]) or 'none'}."
            )


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name.removeprefix("network."), pattern)


def frozen_norms(module: nn.Module, inside_frozen: bool = False) -> list[nn.Module]:
    """Layers with running statistics whose parameters are frozen; or, having none, their container's."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    frozen = not any(trainable) if trainable else inside_frozen
    own = [module] if frozen and getattr(module, "track_running_stats", False) else []
    return own + [norm for child in module.children() for norm in frozen_norms(child, frozen)]


def random_layers(module: nn.Module) -> list[str]:
    """The kinds of layer that make a datum's training loss depend on chance or on its batch."""
    frozen = frozen_norms(module)
    kinds = set()
    for layer in module.modules():
        if layer.training and isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0:
            kinds.add("dropout")
        elif layer.training and isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer not in frozen:
            kinds.add("BatchNorm")
    return sorted(kinds)
