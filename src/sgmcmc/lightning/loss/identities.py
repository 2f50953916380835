"""Ids for the elements of tensors. Two are equal only where the same data gave the same value in the same way."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

FIRST_ID = 2**32  # Above any value that padding fills in.
_ODD = 0x5851F42D4C957F2D  # Products with it wrap around, which makes a hash.


def is_id(ids: Tensor) -> Tensor:
    return ids.abs() >= FIRST_ID


def broadcasts(tensor: Tensor, output: Tensor) -> bool:
    sizes = zip(tensor.shape[::-1], output.shape[::-1], strict=False)
    return tensor.ndim <= output.ndim and all(own in (1, full) for own, full in sizes)


def derived_ids(call: str, sources: Sequence[Tensor], constants: Sequence[Tensor], output: Tensor) -> Tensor:
    """A hash of the call, its operands' ids and constants, and the result. Padding has no id, and gains none."""
    # The values are rounded, since a kernel's last bit may depend on the position.
    ids = _real(output).bfloat16().view(torch.int16).long() + zlib.crc32(call.encode())
    keys = [*sources, *(_real(constant).double().view(torch.long) for constant in constants)]
    from_data = torch.zeros_like(ids, dtype=torch.bool)
    for place, key in enumerate(key.to(output.device) for key in keys):
        if place < len(sources):
            from_data |= is_id(key) if broadcasts(key, output) else is_id(key).any()
        if not broadcasts(key, output):  # Any of its elements may have gone into each of the results.
            key = ((key ^ (key >> 32)) * (2 * _positions(key) + 1)).sum()
            if place < len(sources):
                key = key + _positions(output)
        ids.mul_(_ODD).add_(key)
    ids.mul_(_ODD).mul_(from_data)
    for axis in range(ids.ndim):  # What was broadcast stays so, which tells a covariate from a target.
        if ids.shape[axis] > 1 and all(broadcasts(s, ids) and not s.expand_as(ids).stride(axis) for s in sources):
            first = ids.narrow(axis, 0, 1).expand_as(ids)
            ids = first if torch.equal(first, ids) else ids
    return ids


def places_beyond(sources: Sequence[Tensor], output: Tensor) -> Tensor:
    """Positions along the result's axes that no source has, such as the classes of a one-hot label."""
    own = torch.broadcast_shapes([1] * output.ndim, *(ids.shape for ids in sources if broadcasts(ids, output)))
    shape = [full if size == 1 else 1 for size, full in zip(own, output.shape, strict=True)]
    return _positions(output.new_empty(shape))


def _real(tensor: Tensor) -> Tensor:
    return torch.real(tensor.detach())


def _positions(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
