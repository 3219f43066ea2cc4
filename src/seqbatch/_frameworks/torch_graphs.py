"""Whether torch is recording this code as a graph, and how to keep a function out of one."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils import _pytree

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_is_exporting = getattr(torch.compiler, "is_exporting", bool)  # new in torch 2.7
# As `torch.compiler.disable`, without the second that importing the compiler takes.
_disable = getattr(torch, "_disable_dynamo", torch.compiler.disable)
# No caller is compiled until this module is loaded. If torch has no such module, any may be.
_COMPILER = "torch._dynamo" if find_spec("torch._dynamo") else "torch"
# An older compiler fails where a function of `run_while_compiling` is given a module.
COMPILER_PASSES_MODULES = torch.__version__ >= "2.13"


def is_exporting() -> bool:
    return bool(_is_exporting())


def is_exporting_to_onnx() -> bool:
    return is_exporting() and _is_in_onnx_export()


def is_tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_in_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_capturing() -> bool:
    """Whether the graph is one that no call can leave: a trace, an export or a CUDA graph."""
    return is_tracing() or _is_exporting() or is_in_cuda_graph()


def is_in_graph() -> bool:
    """Captured or compiled. There, a branch on a tensor's values is frozen, or breaks the graph."""
    return torch.compiler.is_compiling() or is_capturing()


def needs_plain_sizes() -> bool:
    """Whether the code runs under a tool that cannot follow an object of ours in a size's place."""
    return torch.compiler.is_dynamo_compiling() or is_tracing()


def eagerly() -> AbstractContextManager[Any]:
    """Meanwhile, compiled functions run as they were written, and nothing is compiled."""
    return torch.compiler.set_stance("force_eager") if _COMPILER in sys.modules else nullcontext()


def never_compiled(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    disabled: Callable[Arguments, Returned] = _disable(function)

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Returned:
        may_be_compiling = torch.compiler.is_compiling() or _COMPILER in sys.modules
        chosen = disabled if may_be_compiling and not is_exporting() else function
        return chosen(*arguments, **options)

    return call


@contextmanager
def _as_plain_code() -> Iterator[None]:
    """Lower the global flags by which torch says that it is compiling or exporting."""
    flags = vars(torch.compiler)
    found = {name: flags.get(name) for name in ("_is_compiling_flag", "_is_exporting_flag")}
    flags.update(dict.fromkeys(found, False))
    try:
        yield
    finally:
        flags.update(found)


def run_outside_the_graph(work: Callable[[], Returned]) -> Returned:
    """While tracing or exporting. A new thread has none of their modes."""
    with _as_plain_code(), ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def name_for_export(kind: type, name: str) -> None:
    """`torch.export.save` stores a named tuple's class by this name."""
    _pytree._register_namedtuple(kind, serialized_type_name=name)


def example_size(size: Any) -> int:
    """A size in the example that is being exported. Unlike `int`, this leaves it dynamic."""
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def require_telling_example(data: torch.Tensor) -> None:
    """The ONNX exporter may fix a dynamic size of 1 in the graph, and still name it as dynamic."""
    if any(isinstance(size, torch.SymInt) and example_size(size) == 1 for size in data.shape):
        raise ValueError(
            "The example has size 1 on a dynamic axis, so the exported model could give wrong "
            "results for other sizes. Export with an example of at least two rows and two steps."
        )


def run_while_compiling(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """torch.compile will call it once as plain code, and keep its result as a constant."""

    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Returned:
        with _as_plain_code():
            return function(*arguments, **options)

    call._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return call


@run_while_compiling
def _is_in_onnx_export() -> bool:
    """The compiler would take torch's own function to be always false."""
    return torch.onnx.is_in_onnx_export()
