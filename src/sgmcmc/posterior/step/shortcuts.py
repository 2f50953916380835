"""Most steps call one network and give its output to the loss. Under each sample, that call alone is repeated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from sgmcmc.batches import tensors_in
from sgmcmc.posterior.step.intercepting import wrapped_forwards


class _Recorded(NamedTuple):
    repeat: Callable[[], Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    versions: list[int]  # Of the inputs before the call, and of the outputs after it.


class Shortcuts:
    """Records the calls of some layers in one run of a step, which has gradients on."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = layers
        self._calls: list[_Recorded] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with wrapped_forwards(self._layers, self._call):
            self._attributes = self._attribute_ids()
            yield

    def to(self, prediction: Tensor) -> Callable[[], Tensor] | None:
        """A function that computes it repeat, if it is an output of one of the calls, perhaps reshaped."""
        for call in reversed(self._calls):
            if [tensor._version for tensor in call.inputs + call.outputs] == call.versions:
                for place, output in enumerate(call.outputs):
                    if _is_reshaped(prediction, output):
                        return partial(_picked, call.repeat, place, prediction.shape)
        return None

    def _call(self, layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        inputs, unchanged = tensors_in([arguments, keywords]), self._attribute_ids() == self._attributes
        versions = [tensor._version for tensor in inputs]
        outputs = tensors_in(output := forward(*arguments, **keywords))
        # A step may hand the network something by an attribute, such as a first hidden state.
        if (
            unchanged
            and self._attribute_ids() == self._attributes
            and not any(tensor.requires_grad for tensor in inputs)
        ):
            versions += [tensor._version for tensor in outputs]
            self._calls.append(_Recorded(partial(forward, *arguments, **keywords), inputs, outputs, versions))
        return output

    def _attribute_ids(self) -> list[int]:
        return [id(value) for layer in self._layers for value in vars(layer).values()]


def whole_networks(module: nn.Module) -> list[nn.Module]:
    """The layers that hold all that differs from one sample to the next. The module itself is the first."""

    def held(layer: nn.Module) -> set[int]:
        return set(map(id, chain(layer.parameters(), layer.buffers())))

    inner = next((child for child in module.children() if held(child) == held(module)), None)
    return [module, *(whole_networks(inner) if inner is not None and not inner._forward_pre_hooks else [])]


def _is_reshaped(first: Tensor, second: Tensor) -> bool:
    if first.layout != second.layout or first.dtype != second.dtype or first.is_sparse or not first.numel():
        return False
    in_order = first.is_contiguous() and second.is_contiguous() and first.numel() == second.numel()
    alike = first.shape == second.shape and first.stride() == second.stride()
    return first.data_ptr() == second.data_ptr() and (in_order or alike)


def _picked(repeat: Callable[[], Any], place: int, shape: tuple[int, ...]) -> Tensor:
    output = repeat()
    output = output if isinstance(output, Tensor) else tensors_in(output)[place]
    return output if output.shape == shape else output.reshape(shape)
