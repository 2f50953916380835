"""Whether a module is the one that a run sampled, and the run's tensors under that module's names."""

import re

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors
from sgmcmc.model.likelihoods import Likelihood, LikelihoodLike, likelihood_of
from sgmcmc.runs.store import Reader


def plain_name(name: str) -> str:
    """The same whether or not a part is compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def layer_named(module: nn.Module, name: str) -> nn.Module:
    return {plain_name(own): layer for own, layer in module.named_modules()}[name]


class Matching:
    """The module is the one that was sampled or that one's network, compiled or not. Lazy layers get their shapes."""

    def __init__(self, run: Reader, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise SettingError(f"The first argument must be the module that was sampled, not {type(module).__name__}.")
        self.module = module = getattr(module, "_orig_mod", module)
        self._tensors = {n: t for n, t in module.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
        self._names = {plain_name(name): name for name in self._tensors}
        shapes = {plain_name(name): shape for name, shape in run.manifest["target"]["parameters"].items()}
        first = next(iter(shapes))
        self._prefix = "network." if first.startswith("network.") and first not in self._names else ""
        if any(map(is_lazy, self._tensors.values())):
            stored = run.fixed() | {name: tensor[0] for name, tensor in next(run.states()).items()}
            module.load_state_dict({n: t for n, t in self._renamed(stored).items() if is_lazy(self._tensors[n])}, False)
        found = {name: self._tensors.get(self._name(name)) for name in shapes if name.startswith(self._prefix)}
        for name, own in found.items():
            if own is None or list(own.shape) != shapes[name]:
                fault = "it has no such tensor" if own is None else f"its own has shape {list(own.shape)}"
                raise SettingError(
                    f"This is not the module that was sampled: {name} has shape {shapes[name]}, and {fault}."
                )
        self.sampled = list(map(self._name, found))

    def own(self, stored: Tensors) -> Tensors:
        """Each on the device, and in the type, of the module's. Those that it lacks are left out."""
        return {name: tensor.to(self._tensors[name]) for name, tensor in self._renamed(stored).items()}

    def fixed(self, run: Reader) -> Tensors:
        """The run's buffers, which a step may write to, and the frozen parameters that the module has not got."""
        return {
            name: tensor
            for name, tensor in self.own(run.fixed()).items()
            if not (isinstance(self._tensors[name], nn.Parameter) and torch.equal(tensor, self._tensors[name]))
        }

    def stacked(self, runs: list[Reader], draws: range) -> tuple[Tensors, Tensors]:
        """Every tensor that differs between samples, [sample, ...]; and the others that differ from the module's."""
        fixed = {run: self.fixed(run) for run in runs}
        groups = [(fixed[run], self.own(group)) for run in runs for group in run.states(draws)]
        common = fixed[runs[0]]
        varying = {name for each in fixed.values() for name in each if not torch.equal(each[name], common[name])}
        varying = varying.union(*(group for _, group in groups))

        def column(name: str, constant: Tensors, group: Tensors) -> torch.Tensor:
            count = len(group[self.sampled[0]])
            return group[name] if name in group else constant[name].expand(count, *constant[name].shape)

        samples = {name: torch.cat([column(name, *pair) for pair in groups]) for name in sorted(varying)}
        return samples, {n: t for n, t in common.items() if not (n in samples or torch.equal(t, self._tensors[n]))}

    def _name(self, stored: str) -> str:
        plain = plain_name(stored)
        return self._names.get(plain.removeprefix(self._prefix), "") if plain.startswith(self._prefix) else ""

    def _renamed(self, stored: Tensors) -> Tensors:
        return {own: tensor for name, tensor in stored.items() if (own := self._name(name))}


def checked_likelihood(run: Reader, module: nn.Module, given: LikelihoodLike | None) -> Likelihood | None:
    chosen, sampled = likelihood_of(module, given), run.manifest["target"].get("likelihood")
    if chosen and sampled and re.sub(r"dim=-?\d", "", repr(chosen)) != re.sub(r"dim=-?\d", "", sampled):
        raise SettingError(f"This is not the model that was sampled: its likelihood is {chosen}, and was {sampled}.")
    return chosen
