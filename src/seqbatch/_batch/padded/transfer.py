"""Copies between the host and a device that do not make either wait.

Helpers branch on a batch's lengths and mask, and reading those from a device would wait for all of
its queued work. So the host keeps a copy of each. The copy is tied to the identity and version of
the device's tensor: it survives a framework's rebuilding of the tuple, and no in-place operation.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seqbatch._frameworks.torch import base_of, has_memory, version_of
from seqbatch._frameworks.torch_graphs import is_in_cuda_graph, is_in_graph


class _Copy(NamedTuple):
    version: int
    values: Tensor  # contiguous, and never handed out


_copies: Any = WeakIdKeyDictionary()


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
        source = tensor.contiguous()
        if tensor.is_cpu and torch.device(device).type == "cuda" and has_memory(source):
            source = source.pin_memory()  # a copy from pageable memory may wait for the device
        moved = move(source, device, non_blocking)
        if known is not None:
            _remember(moved, known)
    return moved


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
    values = [tensor if tensor.is_cpu else _recall(tensor) for tensor in tensors]
    unknown = [place for place, known in enumerate(values) if known is None]
    wholes = [_whole(tensors[place]) for place in unknown]
    for place, whole, copy in zip(unknown, wholes, to_host(wholes), strict=True):
        _remember(whole, copy)
        values[place] = _view_like(tensors[place], whole, copy)
    return values  # type: ignore[return-value]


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
    return _view_like(tensor, whole, copy.values.clone())


def _whole(tensor: Tensor) -> Tensor:
    """What `tensor` is a full view of, or itself. So a mask and its transposes are read once."""
    base = base_of(tensor)
    if base is None or not base.is_contiguous():
        return tensor
    return base if (base.numel(), base.dtype) == (tensor.numel(), tensor.dtype) else tensor


def _view_like(tensor: Tensor, whole: Tensor, values: Tensor) -> Tensor:
    """`values`, which are those of `whole`, seen as `tensor` sees that."""
    if tensor is whole:
        return values
    offset = tensor.storage_offset() - whole.storage_offset()
    return values.as_strided(tensor.shape, tensor.stride(), offset)
