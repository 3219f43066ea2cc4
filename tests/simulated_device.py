"""A second device, "sim", whose tensors lie in host memory and are computed by the CPU's kernels.

It refuses to mix devices, and logs each launch and each wait for the device, by CUDA's rules as we
read them. It counts its tensors' bytes, and can limit them. It shows nothing about time, cuDNN,
TF32, the caching allocator or NCCL.

`install()` cannot be undone, so pytest calls it only under --simulated-device. With it, an
exception in a backward pass aborts the process.
"""

import math
import traceback
import warnings
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "sim"
CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# On CUDA, these read a value or a result's size back.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "unique_consecutive"),
    *("_unique", "_unique2", "unique_dim", "_nested_tensor_from_mask_left_aligned"),
}
_VIEWS = {
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"),
    "is_set_to",
}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}

_logs = []
_libraries = []  # torch drops the kernels with their library


@dataclass
class Log:
    waits: list = field(default_factory=list)  # what each was, and who called it
    launches: int = 0


@dataclass
class Memory:
    limit: float = math.inf
    used: int = 0
    peak: int = 0

    def take(self, size, owner):
        """Until `owner` is gone."""
        if self.used + size > self.limit:
            raise torch.OutOfMemoryError(f"Tried to allocate {size} bytes")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(owner, self._release, size)

    def _release(self, size):
        self.used -= size

    def as_torch_functions(self):
        """For `torch.accelerator`, which has no statistics of a backend in Python."""
        return {
            "memory_allocated": lambda _: self.used,
            "memory_reserved": lambda _: max(self.peak, 1),
            "max_memory_allocated": lambda _: self.peak,
            "reset_peak_memory_stats": lambda _: setattr(self, "peak", self.used),
            "get_memory_info": lambda _: (self.limit - self.used, self.limit),
            "empty_cache": lambda: None,
        }


memory = Memory()


def is_supported():
    has_backend = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
    return has_backend and hasattr(torch._C, "_acc")


@contextmanager
def watch():
    _logs.append(Log())
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


def _log_wait(what):
    if not _logs:
        return
    frames = traceback.extract_stack()
    caller = [one for one in frames if one.filename != __file__ and "/torch/" not in one.filename]
    for log in _logs:
        log.waits.append(f"{what} in {caller[-1].name}, line {caller[-1].lineno}")


def _log_launch():
    for log in _logs:
        log.launches += 1


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _point_at(tensor, storage, like):
    """Make `tensor` see `storage` as `like` sees its own."""
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    geometry = like.storage_offset(), like.shape, like.stride()
    set_storage.redispatch(_CPU_KERNEL, tensor, storage, *geometry)
    return tensor


def _device_storage(host_tensor):
    host = host_tensor.untyped_storage()
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host  # keeps the memory alive
    memory.take(host.nbytes(), host)
    return storage


def _as_device(value):
    """The same memory, as a tensor of this device."""
    if not isinstance(value, torch.Tensor):
        return value
    blank = torch._C._acc.create_empty_tensor((0,), value.dtype)
    return _point_at(blank, _device_storage(value), value)


def _as_host(value):
    if isinstance(value, torch.device):
        return CPU
    if not _is_ours(value):
        return value
    blank = torch.empty(0, dtype=value.dtype, device=CPU)
    return _point_at(blank, value.untyped_storage().host, value)


def _check_indexing(name, args):
    """Indices may be on the CPU, at the price of a wait. Gives the other arguments."""
    target, indices, *rest = args
    if not _is_ours(target):
        raise RuntimeError("indices should be either on cpu or on the indexed tensor's device")
    indices = [index for index in indices if index is not None]
    is_fill = name != "index" and len(indices) == 1 and rest[0].is_cpu and rest[0].numel() == 1
    for index in indices:
        if index.is_cpu:
            _log_wait("an index on the CPU")
        elif index.dtype == torch.bool and not is_fill:
            _log_wait("a boolean index")
    return target, rest


def _check_and_log(name, args, kwargs):
    is_indexing = name in ("index", "_index_put_impl_")
    checked = _check_indexing(name, args) if is_indexing else (args, kwargs)
    for value in tree_leaves(checked):
        if isinstance(value, torch.Tensor) and value.is_cpu and value.ndim:
            raise RuntimeError(f"Expected all tensors to be on the same device ({name})")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _log_wait(name)
    if not name.startswith(("empty", "resize")):
        _log_launch()


def _with_numbers_wrapped(operator, args):
    """A number that torch had wrapped as a tensor, as in `tensor % 4`, arrives unwrapped."""
    is_double = any(getattr(value, "dtype", None) == torch.float64 for value in args)
    return [
        torch.tensor(value, dtype=torch.float64 if is_double else None, device=CPU)
        if str(declared.type) == "Tensor" and isinstance(value, int | float)
        else value
        for value, declared in zip(args, operator._schema.arguments, strict=False)
    ]


def _run_on_host(operator, *args, **kwargs):
    _check_and_log(operator._schema.name.removeprefix("aten::"), args, kwargs)
    originals = {}  # by the id of each one's stand-in on the host

    def to_host(value):
        stand_in = _as_host(value)
        if isinstance(value, torch.Tensor):
            originals[id(stand_in)] = value, stand_in
        return stand_in

    def to_device(value):
        return originals[id(value)][0] if id(value) in originals else _as_device(value)

    args = _with_numbers_wrapped(operator, args)
    result = operator(*tree_map(to_host, args), **tree_map(to_host, kwargs))
    for value, stand_in in originals.values():
        was_resized = (value.shape, value.stride()) != (stand_in.shape, stand_in.stride())
        if was_resized and _is_ours(value):
            _point_at(value, _device_storage(stand_in), stand_in)
    return tree_map(to_device, result)


def _copy(target, source, non_blocking=False):
    if _is_ours(target) != _is_ours(source) and target.numel() and not non_blocking:
        _log_wait("a copy to the device" if _is_ours(target) else "a copy to the host")
    _log_launch()
    _as_host(target).copy_(_as_host(source))
    return target


def _to_copy(tensor, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    blank = torch.empty_like(
        tensor,
        dtype=dtype,
        device=device or tensor.device,
        memory_format=memory_format or torch.preserve_format,
    )
    return _copy(blank, tensor, non_blocking)


class _OnTheOtherSide(torch.autograd.Function):
    """A differentiable copy between the host and the device, which is not logged."""

    @staticmethod
    def forward(context, tensor):
        return _as_host(tensor).clone() if _is_ours(tensor) else _as_device(tensor.clone())

    @staticmethod
    def backward(context, gradient):
        return _OnTheOtherSide.apply(gradient)


def _run_recurrent(operator, *args):
    """As one fused call, with cuDNN's demands."""
    is_packed = operator._overloadname == "data"
    state, weights, _, _, _, is_training, *_ = args[2:] if is_packed else args[1:]
    are_ours = all(map(_is_ours, tree_leaves((args[0], state, weights))))
    if not are_ours or (is_packed and _is_ours(args[1])):
        raise RuntimeError("Input, hidden and parameter tensors are not at the same device")
    if not all(part.is_contiguous() for part in tree_leaves(state)):
        raise RuntimeError("rnn: hx is not contiguous")
    on_host = tree_map(lambda one: _OnTheOtherSide.apply(one) if _is_ours(one) else one, args)
    results = tuple(map(_OnTheOtherSide.apply, operator(*on_host)))
    for result in results:
        if result.requires_grad and not is_training:
            result.register_hook(_warn_of_backward)
    return results


def _warn_of_backward(_):
    warnings.warn("cuDNN would raise: RNN backward needs training mode", stacklevel=1)


def _register(library, name):
    """One overload of an operator, such as "add.Tensor"."""
    base, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, base), overload or "default")
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{name}")
    is_basic = has_kernel("CPU") and not has_kernel("CompositeImplicitAutograd")
    own = {"copy_": _copy, "_to_copy": _to_copy, "_fused_sdp_choice": lambda *_, **__: 0}
    if name in own:
        library.impl(name, own[name], "PrivateUse1")
    elif base in _RECURRENT:
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.impl(name, partial(_run_recurrent, operator), key)
    elif base in _VIEWS and has_kernel("CPU"):
        library.impl(name, partial(operator.redispatch, _CPU_KERNEL), "PrivateUse1")
    elif is_basic or name in ("convolution", "convolution_backward"):
        library.impl(name, partial(_run_on_host, operator), "PrivateUse1")


def install():
    class Backend(backend_registration._DummyBackendModule):
        """`torch.sim`. Its kernels draw from the CPU's generator."""

        def get_amp_supported_dtype(self):
            return [torch.float16, torch.bfloat16]

        def get_rng_state(self, device=None):
            return torch.get_rng_state()

        def set_rng_state(self, state, device=None):
            torch.set_rng_state(state)

    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    torch.autograd.set_multithreading_enabled(False)
    _libraries.append(torch.library.Library("aten", "IMPL"))
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        if space == "aten" and hasattr(torch.ops.aten, name.partition(".")[0]):
            _register(_libraries[-1], name)
