"""Operators written another way, with the same result, where torch's own way is slow in a recorded CPU step.

Each returns `NotImplemented` for arguments that are better left alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
TINY = 2**14  # Multiplications.
NARROW = 16  # A product with fewer columns leaves the vector registers empty, and is faster transposed.
SHARE = 128  # The fewest rows of a batch that are worth a thread's own product.


def _product(batch_size: int, compiled: bool, left: Tensor, right: Tensor) -> Any:
    if left.numel() * right.shape[-1] <= TINY:  # As a sum, it is fused with its neighbours instead of being called.
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2) if compiled else NotImplemented
    if right.shape[-1] < min(NARROW, left.shape[-2]):
        return (right.mT @ left.mT).mT.contiguous()
    threads = torch.get_num_threads()
    if left.ndim > 2 or threads == 1 or batch_size % threads or batch_size < threads * SHARE:
        return NotImplemented
    # Each thread keeps its own share of the batch from layer to layer, which spares copies between the cores' caches.
    if len(left) == batch_size:
        return aten.bmm(left.unflatten(0, (threads, -1)), right.expand(threads, -1, -1)).flatten(0, 1)
    if len(right) == batch_size:
        return aten.bmm(left.unflatten(1, (threads, -1)).transpose(0, 1), right.unflatten(0, (threads, -1))).sum(0)
    return NotImplemented


def _product_plus(product: Callable[..., Any], bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    found = NotImplemented if factors else product(left, right)
    return found if found is NotImplemented else bias + found


def _convolution_backward(gradient: Tensor, *arguments: Any) -> Any:
    """On several threads, oneDNN can take longer over a narrow bias than over all the rest."""
    *layer, wanted = arguments
    if not wanted[2]:
        return NotImplemented
    of_input, of_weight, _ = aten.convolution_backward(gradient, *layer, [*wanted[:2], False])
    lines = gradient.movedim(1, -1).flatten(0, -3)  # Summed as whole lines of pixels, which fill the vector registers.
    return of_input, of_weight, lines.flatten(1).sum(0).view(lines.shape[1:]).sum(0)


def _max_pool_backward(gradient: Tensor, images: Tensor, *settings: Any) -> Any:
    """For 2 × 2 pooling, finding the first maximum again is faster than reading its index."""
    size, stride, padding, dilation, ceiling, _ = settings
    if images.ndim != 4 or {*size, *stride} != {2} or any(padding) or {*dilation} != {1} or ceiling:
        return NotImplemented
    (height, spare_row), (width, spare_column) = (divmod(side, 2) for side in images.shape[2:])
    # The axes are image, row of windows, row in a window, column of windows, column in a window, channel.
    windows = images[..., : 2 * height, : 2 * width].movedim(1, -1).unflatten(1, (-1, 2)).unflatten(3, (-1, 2))
    a, b, c, d = (corner for row in windows.split(1, 2) for corner in row.split(1, 4))
    top = a.maximum(b).maximum(c).maximum(d)
    first = torch.where(a == top, 0.0, torch.where(b == top, 1.0, torch.where(c == top, 2.0, 3.0)))
    chosen = first == torch.arange(4.0).view(2, 1, 2, 1)
    spread = torch.where(chosen, gradient.movedim(1, -1)[:, :, None, :, None], 0).flatten(3, 4).flatten(1, 2)
    return functional.pad(spread, [0, 0, 0, spare_column, 0, spare_row]).movedim(-1, 1)


def _copy(tensor: Tensor | float, **changes: Any) -> Any:
    """Bytes to floats, by a call that the compiler cannot see into: its own loop is three times as slow."""
    cast = isinstance(tensor, Tensor) and tensor.dtype == torch.uint8 and changes == {"dtype": torch.float32}
    return torch.ops.sgmcmc.to_float(tensor) if cast else NotImplemented


torch.library.define("sgmcmc::to_float", "(Tensor bytes) -> Tensor")
torch.library.impl("sgmcmc::to_float", "default", Tensor.float)


def rewrites(batch_size: int, compiled: bool) -> Any:
    """As `make_fx` takes them. Some gain only where a compiler fuses their parts."""
    product = partial(_product, batch_size, compiled)
    fused = {aten.max_pool2d_with_indices_backward.default: _max_pool_backward, aten._to_copy.default: _copy}
    return {
        aten.mm.default: product,
        aten.bmm.default: product,
        aten.addmm.default: partial(_product_plus, product),
        aten.convolution_backward.default: _convolution_backward,
        **(fused if compiled else {}),
    }
