"""Most steps call one network and give its output to the loss. Under each sample, that call alone is repeated."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from sgmcmc.batches import tensors_in
from sgmcmc.functional import patched


class _Made(NamedTuple):
    again: Callable[[], Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    versions: list[int]  # Of the inputs before the call, and of the outputs after it.


class Shortcuts:
    """Watches one run of a step, which has gradients on."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = layers
        self._calls: list[_Made] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers:
                forward = update_wrapper(partial(self._call, layer.forward), layer.forward)
                stack.enter_context(patched(layer, forward=forward))
            self._attributes = self._identities()
            yield

    def to(self, prediction: Tensor) -> Callable[[], Tensor] | None:
        """If it is an output of such a call, perhaps reshaped."""
        for made in reversed(self._calls):
            if [tensor._version for tensor in made.inputs + made.outputs] == made.versions:
                for place, output in enumerate(made.outputs):
                    if _is_reshaped(prediction, output):
                        return partial(_picked, made.again, place, prediction.shape)
        return None

    def _call(self, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        inputs, unchanged = tensors_in([arguments, keywords]), self._identities() == self._attributes
        versions = [tensor._version for tensor in inputs]
        outputs = tensors_in(output := forward(*arguments, **keywords))
        # A step may hand the network something by an attribute, such as a first hidden state.
        if unchanged and self._identities() == self._attributes and not any(tensor.requires_grad for tensor in inputs):
            versions += [tensor._version for tensor in outputs]
            self._calls.append(_Made(partial(forward, *arguments, **keywords), inputs, outputs, versions))
        return output

    def _identities(self) -> list[int]:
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


def _picked(again: Callable[[], Any], place: int, shape: tuple[int, ...]) -> Tensor:
    output = again()
    output = output if isinstance(output, Tensor) else tensors_in(output)[place]
    return output if output.shape == shape else output.reshape(shape)
