"""What torch has no public way to tell."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from seqbatch._base.messages import warn_once

EXTRA_STATE = "_extra_state"  # a `state_dict`'s key for the result of `get_extra_state`
# The class of an attention layer's `out_proj`. Without it, an encoder runs by its own code.
OUTPUT_PROJECTION = getattr(nn.modules.linear, "NonDynamicallyQuantizableLinear", nn.Linear)


def _warn_of(missing: AttributeError) -> None:
    warn_once(
        "torch's private names",
        f"seqbatch does not know torch {torch.__version__} ({missing}), so it takes slower code "
        "that gives the same results. Upgrade seqbatch.",
    )


def _refusal(task: str, missing: AttributeError) -> RuntimeError:
    return RuntimeError(
        f"seqbatch cannot {task} on torch {torch.__version__} ({missing}). Upgrade seqbatch."
    )


def why_operators_are_needed() -> str | None:
    """What is watching or changing torch's operators, and so would miss the work of a kernel."""
    try:
        if torch._C._len_torch_dispatch_stack():
            return "cannot be traced or exported"
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return "does not run under torch.func or forward-mode differentiation"
    except AttributeError as missing:
        _warn_of(missing)
        return f"does not run on torch {torch.__version__} ({missing})"
    return None


def has_memory(tensor: Tensor) -> bool:
    """False for sparse, fake, batched and other tensors whose values have no plain address."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    try:
        return not tensor.is_nested and torch._C._has_storage(tensor)
    except AttributeError as missing:
        _warn_of(missing)
        return False


def version_of(tensor: Tensor) -> int | None:
    """A number that each in-place operation on the tensor or its views raises, if it has one."""
    try:
        return None if tensor.is_inference() else tensor._version
    except AttributeError as missing:
        _warn_of(missing)
        return None


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that it is a view of, if that is known."""
    try:
        return tensor._base
    except AttributeError as missing:
        _warn_of(missing)
        return None


def assert_in_graph(condition: Tensor, message: str) -> None:
    """A check that a graph can hold, and for which the host does not wait."""
    try:
        torch._assert_async(condition, message)
    except AttributeError as missing:
        raise _refusal("check a batch inside a graph", missing) from None


def may_have_hooks(module: nn.Module) -> bool:
    """Its own, or those for all modules."""
    try:
        shared = nn.modules.module
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or shared._global_forward_hooks
            or shared._global_forward_pre_hooks
            or shared._global_backward_hooks
            or shared._global_backward_pre_hooks
        )
    except AttributeError as missing:
        _warn_of(missing)
        return True


def runs_only(module: nn.Module, forwards: Collection[Callable[..., Any]]) -> bool:
    """Whether calling the module does nothing but one of those `forward` functions."""
    return getattr(module.forward, "__func__", None) in forwards and not may_have_hooks(module)


def is_compiled_module(module: nn.Module) -> bool:
    """Scripted, or wrapped by `torch.compile`. Their own classes would take seconds to import.

    A class from any private package of torch's counts, so the compiler may change its name.
    """
    return type(module).__module__.startswith(("torch.jit.", "torch._"))


def is_quantized_rnn(module: object) -> bool:
    """Whether it is a dynamically quantized LSTM or GRU. Their cells have no `mode`."""
    is_quantized = type(module).__module__ == "torch.ao.nn.quantized.dynamic.modules.rnn"
    return is_quantized and hasattr(module, "mode")


def is_torchs_loss(function: object) -> bool:
    """Whether it is one of torch's own loss modules, and no subclass, or one of its functions."""
    if isinstance(function, nn.Module):
        return type(function).__module__ == nn.MSELoss.__module__
    return getattr(function, "__module__", None) == functional.__name__


class AdaptsStateDict(nn.Module):
    """A module that may edit a `state_dict` before it is loaded.

    torch's public hook would be stored in each pickle of the module, and be missing from old ones.
    """

    def _adapt_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Edit it in place. This module's keys begin with `prefix`."""

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        self._adapt_state_dict(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dict of them, to change in place."""
    try:
        return module._buffers
    except AttributeError as missing:
        raise _refusal("protect a model's buffers", missing) from None


def attributes_of(module: nn.Module, names: Collection[str]) -> list[Any]:
    """As `getattr` gives them, which finds each parameter only after it has built an error."""
    own = vars(module)
    parameters = own.get("_parameters", {}) if own.keys().isdisjoint(names) else {}
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def shared_storage(size: int) -> torch.UntypedStorage | None:
    """That many bytes of shared memory, as torch's `default_collate` takes them, or None."""
    try:
        return torch.UntypedStorage._new_shared(size)  # type: ignore[no-any-return]
    except AttributeError as missing:
        _warn_of(missing)
        return None


def memory_events(profile: Any) -> list[int]:
    """The bytes of each allocation on the CPU in order of time, and negative for each release."""
    try:
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        on_cpu = [event for event in events if event.device_type().name == "CPU"]
        return [event.nbytes() for event in sorted(on_cpu, key=lambda event: event.start_ns())]
    except AttributeError as missing:
        raise _refusal("measure the CPU's memory", missing) from None


def extension_path() -> str:
    """The shared library through which the loader finds those that torch depends on."""
    return str(torch._C.__file__)
