"""Functions of each value alone, and arithmetic with parameters or with values of equal lengths."""

from typing import Any

from torch import Tensor

from seqbatch._frameworks.torch_graphs import needs_plain_sizes
from seqbatch._nn.layers.padded.operation import Operation, plain
from seqbatch._nn.layers.padded.steps import Steps
from seqbatch._nn.layers.padded.timeline import RefusalError
from seqbatch._nn.layers.padded.width import AS_NUMBER, Width, map_values

KEEP_ZERO = (
    *("relu", "relu6", "leaky_relu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish"),
    *("tanh", "hardswish", "softsign", "tanhshrink", "hardshrink", "softshrink", "dropout"),
    *("neg", "negative", "abs", "square", "sign", "sin", "erf", "round", "floor", "ceil", "trunc"),
    *("clone", "contiguous", "detach", "data", "zeros_like", "zero", "nan_to_num", "cpu", "cuda"),
    *("float", "double", "half", "bfloat16", "long", "int", "bool"),
)
MOVE_ZERO = (
    *("sigmoid", "hardsigmoid", "log_sigmoid", "softplus", "hardtanh", "threshold", "cos", "atan"),
    *("alpha_dropout", "clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum"),
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "multiply", "subtract"),
    *("addcmul", "lerp", "copy", "fill", "eq", "ne", "lt", "le", "gt", "ge", "isnan", "isfinite"),
    *("and", "or", "xor", "invert", "logical_and", "logical_or", "logical_not", "bitwise_not"),
    *("ones_like", "full_like", "rand_like", "randn_like", "bernoulli", "uniform", "normal"),
)
# Their values or gradients may be infinite where the padding lies.
SINGULAR = (
    *("div", "idiv", "rdiv", "truediv", "itruediv", "rtruediv", "divide", "true_divide"),
    *("floor_divide", "floordiv", "remainder", "mod", "fmod", "reciprocal", "addcdiv"),
    *("pow", "ipow", "rpow", "sqrt", "rsqrt", "exp", "expm1", "exp2", "sinh", "cosh", "tan"),
    *("log", "log1p", "log2", "log10", "logit", "asin", "acos", "asinh", "atanh", "atan2"),
    *("where", "masked_fill", "empty_like"),
)


def on_each_value(operation: Operation) -> Tensor:
    leader = common_steps(operation)
    is_zero = leader.is_zero and operation.name in KEEP_ZERO
    return operation.run.track(leader.with_data(operation.call(), is_zero))


def on_real_values(operation: Operation) -> Tensor:
    """Selection before and after it keeps the padding finite, and its gradient zero."""
    leader = common_steps(operation)
    first = operation.argument(0, "input")
    copies = []

    def with_ones(value: Any) -> Any:
        if not isinstance(value, Steps) or value.axes.batch is None:
            return plain(value)
        copies.append(value.filled(1))
        return copies[-1]

    result = operation.call(with_ones)
    cleared = leader.with_data(result).filled(0)
    if copies and result is copies[0]:  # it worked in place
        cleared = first.data.copy_(cleared)
    elif result is plain(first) and cleared is not result:
        cleared = result.copy_(cleared)
    return operation.run.track(leader.with_data(cleared, is_zero=True))


def into_out(operation: Operation) -> Any:
    """A function with `out=` is that function, and then a copy."""
    run = operation.run
    options = {name: value for name, value in operation.kwargs.items() if name != "out"}
    args, options = map_values(
        (operation.args, options), lambda value: value.data if isinstance(value, Steps) else value
    )
    result = run.resumed(operation.function, *args, **options)
    target = plain(operation.kwargs["out"])
    if not isinstance(target, Tensor) or target.shape != result.shape:
        raise RefusalError("may write only into one tensor of its result's shape.")
    return run.resumed(Tensor.copy_, target, result)


def convert(operation: Operation) -> Any:
    """Any other tensor gives only its dtype and device."""
    first = operation.args[0]
    result = operation.call()
    return operation.track_all(result, first) if isinstance(first, Steps) else result


def common_steps(operation: Operation) -> Steps:
    """The operand whose rows and lengths the result has, if all of them agree."""
    if operation.all_of(Width):
        raise RefusalError(AS_NUMBER)
    operands: list[Steps] = operation.all_of(Steps)
    leader = operands[0]
    for steps in operands:
        if len(steps.axes.times) > len(leader.axes.times):
            leader = steps
    batches = [steps.axes.batch for steps in operands if steps.axes.batch is not None]
    if batches and len(batches) < len(operands):  # a table's first step is each row's first
        leader.timeline.require_no_gaps()
    if batches and leader.axes.batch is None:
        leader = Steps(leader.data, leader.timeline, leader.axes._replace(batch=batches[0]))
    for steps in operands:
        has_time = bool(steps.axes.times)
        if steps.axes.batch not in (None, leader.axes.batch) or (
            has_time and steps.axes.times != leader.axes.times
        ):
            raise RefusalError("combines tensors whose samples or steps lie on different axes.")
        if has_time and not steps.timeline.equals(leader.timeline):
            raise RefusalError("combines tensors whose rows have different lengths.")
        if not has_time and spans(steps.data, leader.axes.times):
            raise RefusalError("lays a tensor's features along time.")
    # Where a width is a plain size, any tensor may be a table. But one with a row for each
    # sample may come from an operation that the compiler has not shown to the tracker.
    rows = () if leader.axes.batch is None else (leader.axes.batch,)
    for tensor in operation.all_of(Tensor):
        if spans(tensor, rows if needs_plain_sizes() else leader.axes.times):
            raise RefusalError(
                f"combines the batch with a tensor of shape {tuple(tensor.shape)}, which varies "
                "along time."
            )
    return leader


def spans(tensor: Tensor, axes: tuple[int, ...]) -> bool:
    return any(tensor.ndim >= -at and tensor.shape[at] != 1 for at in axes)
