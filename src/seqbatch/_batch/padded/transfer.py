"""Copies between the host and a device that do not make either wait.

Helpers branch on a batch's lengths and mask, and reading those from a device would wait for all of
its queued work. So the host keeps a copy of each one that it sends. The copy is tied to the
identity and version of the device's tensor: it survives a framework's rebuilding of the tuple, and
no in-place operation. What is read back is never kept, as a replayed CUDA graph rewrites its
outputs without changing either.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seqbatch._frameworks.torch import assert_in_graph, base_of, has_memory, version_of
from seqbatch._frameworks.torch_graphs import is_in_cuda_graph, is_in_graph


class _Copy(NamedTuple):
    version: int
    values: Tensor  # contiguous, and never handed out


_copies: Any = WeakIdKeyDictionary()
_WITHOUT_ASSERTIONS = ("mps", "xla", "meta")
_STALE = (
    "The lengths or mask of a Padded were overwritten on the device, through .data or by a "
    "collective. After that, go on with Padded(data, lengths.clone(), mask.clone())."
)


def move(tensor: Tensor, device: Any, non_blocking: bool | None = None) -> Tensor:
    """Copy to a device, by default without blocking. A copy to MPS blocks, as it may read late."""
    if non_blocking is None:
        non_blocking = tensor.is_cpu and torch.device(device).type not in ("cpu", "mps")
    return tensor.to(device, non_blocking=non_blocking)


def send(tensor: Tensor, device: Any, non_blocking: bool | None = None) -> Tensor:
    """`move` for lengths, masks and indices. What the host knew of their values, it keeps."""
    if tensor.device == device:
        return tensor
    if is_in_graph():
        return move(tensor, device, non_blocking)
    with torch.inference_mode(False):  # an inference tensor has no version
        known = tensor.contiguous() if tensor.is_cpu else _recall(tensor)
        moved = _move_pinned(tensor.contiguous(), device, non_blocking)
        if known is not None:
            _remember(moved, known)
    return moved


def _move_pinned(tensor: Tensor, device: Any, non_blocking: bool | None = None) -> Tensor:
    if tensor.is_cpu and torch.device(device).type == "cuda" and has_memory(tensor):
        tensor = tensor.pin_memory()  # a copy from pageable memory may wait for the device
    return move(tensor, device, non_blocking)


def derive(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`function(tensor)`, whose values the host knows if it knew the tensor's."""
    known = None if tensor.is_cpu or is_in_graph() else _recall(tensor)
    return function(tensor) if known is None else send(function(known), tensor.device)


def on_host(*tensors: Tensor) -> list[Tensor]:
    """Their values on the CPU. It waits once if the host does not know them all."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    if not torch.compiler.is_compiling() and is_in_cuda_graph():
        raise RuntimeError(
            "This call needs a batch's lengths on the host, which a CUDA graph cannot record. "
            "Call masked_loss, slice, inner and the like outside the graph."
        )
    if is_in_graph():
        return [tensor.cpu() for tensor in tensors]
    return to_host([_host_copy_or_itself(tensor) for tensor in tensors])


def _host_copy_or_itself(tensor: Tensor) -> Tensor:
    known = None if tensor.is_cpu else _recall(tensor)
    if known is None:
        return tensor
    if tensor.device.type not in _WITHOUT_ASSERTIONS:
        # Some writes change no version. The device checks for those, and the host does not wait.
        assert_in_graph((tensor == _move_pinned(known.contiguous(), tensor.device)).all(), _STALE)
    return known


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy them with one wait for each device: copies arrive in order, so only the last blocks."""
    copies = list(tensors)
    by_size = sorted(range(len(tensors)), key=lambda place: tensors[place].numel())
    largest = {tensors[place].device: place for place in by_size}
    for place in by_size:
        tensor = tensors[place]
        if place == largest[tensor.device] or tensor.layout != torch.strided:
            copies[place] = tensor.cpu()
        elif not tensor.is_cpu:  # torch would rearrange a strided one before it had arrived
            copies[place] = tensor.contiguous().to("cpu", non_blocking=True)
    return copies


def _remember(tensor: Tensor, values: Tensor) -> None:
    if tensor.is_cpu or not (has_memory(tensor) and has_memory(values)):
        return
    version = version_of(tensor)
    if version is not None:
        _copies[tensor] = _Copy(version, values.clone(memory_format=torch.contiguous_format))


def _recall(tensor: Tensor) -> Tensor | None:
    whole = _whole(tensor)
    copy = _copies.get(whole)
    if copy is None or copy.version != version_of(whole):
        return None
    offset = tensor.storage_offset() - whole.storage_offset()
    values: Tensor = copy.values.clone()
    return values.as_strided(tensor.shape, tensor.stride(), offset)


def _whole(tensor: Tensor) -> Tensor:
    """What `tensor` is a full view of, or itself. So one copy serves a mask's transposes."""
    base = base_of(tensor)
    if base is None or not base.is_contiguous():
        return tensor
    return base if (base.numel(), base.dtype) == (tensor.numel(), tensor.dtype) else tensor
