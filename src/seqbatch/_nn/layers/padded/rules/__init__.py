"""For each torch function that the padded route knows, the rule that makes it exact."""

from collections.abc import Callable
from typing import Any

from seqbatch._nn.layers.padded.operation import Operation
from seqbatch._nn.layers.padded.rules import (
    attention,
    cuts,
    elementwise,
    features,
    modules,
    norms,
    reductions,
    shapes,
    tables,
    windows,
)

Rule = Callable[[Operation], Any]

_NAMES: dict[Rule, tuple[str, ...]] = {
    elementwise.on_each_value: elementwise.KEEP_ZERO + elementwise.MOVE_ZERO,
    elementwise.on_real_values: elementwise.SINGULAR,
    elementwise.convert: ("to", "type", "type_as"),
    features.linear: ("linear",),
    features.layer_norm: ("layer_norm", "rms_norm"),
    features.on_channels: ("prelu", "dropout1d", "dropout2d", "feature_alpha_dropout"),
    features.along_axes: tuple(features.AXIS_ARGUMENTS),
    features.embed: ("embedding",),
    features.multiply_by_matrix: ("matmul",),
    Operation.call: shapes.QUERIES,
    shapes.measure: ("shape", "size", "len"),
    shapes.rearrange: shapes.VIEWS,
    cuts.index: ("getitem",),
    shapes.expand_as: ("expand_as",),
    shapes.view_as_itself: ("view_as",),
    shapes.assign: ("setitem",),
    shapes.concatenate: ("cat", "concat", "concatenate", "stack"),
    tables.from_width: tables.NEW_LIKE_SELF,
    windows.convolve: ("conv1d", "conv2d"),
    windows.convolve_transposed: ("conv_transpose1d", "conv_transpose2d"),
    windows.max_pool: ("max_pool1d", "max_pool2d"),
    windows.average_pool: ("avg_pool1d", "avg_pool2d"),
    windows.pad: ("pad",),
    reductions.adaptive_pool: tuple(
        f"adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2)
    ),
    norms.batch_norm: ("batch_norm",),
    norms.group_norm: ("group_norm",),
    norms.instance_norm: ("instance_norm",),
    attention.self_attention: ("multi_head_attention_forward",),
    attention.dot_product: ("scaled_dot_product_attention",),
    modules.run_module: ("call_module",),
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names}

# Without its rule, such an operation would give other values on the real steps.
READ_PADDING = (
    *(windows.convolve, windows.convolve_transposed, windows.max_pool, windows.average_pool),
    *(windows.pad, norms.batch_norm, norms.group_norm, norms.instance_norm),
    *(attention.self_attention, attention.dot_product),
)
