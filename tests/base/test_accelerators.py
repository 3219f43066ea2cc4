import pytest

from seqbatch._base.accelerators import is_out_of_memory


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "MPS backend out of memory (MPS allocated: 5.00 GB)",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000 bytes.",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 4000000000 bytes.",
        "unable to mmap 4096 bytes from file </torch_1>: Cannot allocate memory (12)",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in",
        "FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::1024",
    ],
)
def test_each_backends_lack_of_memory_is_known(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(ValueError(message))


@pytest.mark.parametrize(
    "message", ["cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH", "illegal memory access"]
)
def test_other_failures_are_no_lack_of_memory(message):
    assert not is_out_of_memory(RuntimeError(message))
