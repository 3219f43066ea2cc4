"""The kernel works on raw memory, so each address that it gets is checked here."""

import torch
from torch import Tensor

from seqbatch._frameworks.torch import has_memory
from seqbatch._kernels import arrays

_CPU = torch.device("cpu")


def allocate(*shape: int) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32, device=_CPU)


def allocate_private(floats: int) -> Tensor:
    """A buffer that no user sees, and so can take NumPy's faster memory."""
    return torch.from_numpy(arrays.allocate(floats)[0])


class Addresses:
    """Gives tensors' addresses, in floats, and keeps the tensors alive for as long as it lives."""

    def __init__(self) -> None:
        self._held: list[Tensor | arrays.Scratch] = []

    def of(self, tensor: Tensor | None, *shape: int) -> int:
        """The tensor's address, or that of a contiguous copy. None has the address 0."""
        if tensor is None:
            return 0
        fits = tensor.shape == shape and tensor.dtype == torch.float32
        if not (fits and tensor.is_cpu and has_memory(tensor)):
            raise ValueError(
                f"The native kernel needs a float32 CPU tensor of shape {shape}, but got a "
                f"{tensor.dtype} one of shape {tuple(tensor.shape)} on {tensor.device}. Do not "
                "replace a weight or an input between the forward and the backward pass."
            )
        return self.of_checked(tensor)

    def of_checked(self, tensor: Tensor) -> int:
        """The same, for a plain float32 CPU tensor whose shape the caller has checked."""
        address = tensor.data_ptr()
        if not tensor.is_contiguous() or tensor.is_neg() or address % 4:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            address = tensor.data_ptr()
        if tensor.untyped_storage().nbytes() < 4 * (tensor.storage_offset() + tensor.numel()):
            raise ValueError("The native kernel got a tensor whose storage has been freed.")
        self._held.append(tensor)
        return address // 4

    def new(self, *shape: int) -> tuple[Tensor, int]:
        """An uninitialised tensor, and its address."""
        tensor = allocate(*shape)
        self._held.append(tensor)
        return tensor, tensor.data_ptr() // 4

    def scratch(self, floats: dict[str, int]) -> dict[str, int]:
        """Buffers of these sizes, cut from one allocation."""
        scratch = arrays.Scratch(floats)
        self._held.append(scratch)
        return scratch.addresses
