"""torch's own Transformer encoder, with every layer on the real steps alone."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from seqbatch._frameworks.torch import OUTPUT_PROJECTION, may_have_hooks
from seqbatch._nn.attention import Groups, attend_by_groups

ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)

# These very classes: a subclass may do anything.
_PARTS = {
    *(*ENCODERS, nn.ModuleList, nn.MultiheadAttention, nn.Dropout, nn.Identity),
    *(nn.Linear, OUTPUT_PROJECTION, nn.LayerNorm, nn.RMSNorm),
    *(nn.ReLU, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.ELU, nn.Mish, nn.Tanh),
}
_ACTIVATIONS = (functional.relu, functional.gelu, functional.silu)
# `encode` would bypass one that has been replaced on a layer.
_HELPER_METHODS = vars(nn.TransformerEncoderLayer).keys() - {"forward"}


def is_torchs_own(part: Any) -> bool:
    """Whether `encode` would do all that this part of an encoder does."""
    own = vars(part)
    if type(part) not in _PARTS or may_have_hooks(part) or own.keys() & _HELPER_METHODS:
        return False
    if isinstance(part, nn.MultiheadAttention):
        return part.in_proj_weight is not None and part.bias_k is None and not part.add_zero_attn
    has_one_axis = len(own.get("normalized_shape", [0])) == 1
    return has_one_axis and own.get("activation", functional.relu) in _ACTIVATIONS


def layers_of(encoder: Any) -> list[Any]:
    return list(encoder.layers) if isinstance(encoder, nn.TransformerEncoder) else [encoder]


def encode(encoder: Any, steps: Tensor, groups: Groups, causal: bool) -> Tensor:
    """For (steps, features), with the sequences end to end."""
    for layer in layers_of(encoder):
        if layer.norm_first:
            steps = steps + _attend(layer, layer.norm1(steps), groups, causal)
            steps = steps + _feed_forward(layer, layer.norm2(steps))
        else:
            steps = layer.norm1(steps + _attend(layer, steps, groups, causal))
            steps = layer.norm2(steps + _feed_forward(layer, steps))
    final_norm = getattr(encoder, "norm", None)
    return steps if final_norm is None else final_norm(steps)


def _attend(layer: Any, steps: Tensor, groups: Groups, causal: bool) -> Any:
    attention = layer.self_attn
    projected = functional.linear(steps, attention.in_proj_weight, attention.in_proj_bias)
    attended = attend_by_groups(
        projected.unflatten(1, (3, attention.num_heads, -1)),
        groups,
        dropout=attention.dropout if attention.training else 0.0,
        causal=causal,
    )
    return layer.dropout1(attention.out_proj(attended))


def _feed_forward(layer: Any, steps: Tensor) -> Any:
    hidden = layer.dropout(layer.activation(layer.linear1(steps)))
    return layer.dropout2(layer.linear2(hidden))


def leaves_the_order_to_us(module: nn.Module) -> bool:
    """Whether only torch's own code calls its recurrent and attention layers, if it has any.

    Such a layer is then given each sample's steps as steps, whatever its `batch_first`.
    """
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        return all(map(leaves_the_order_to_us, module.children()))
    kinds = (nn.RNNBase, nn.MultiheadAttention)
    if isinstance(module, (*kinds, *ENCODERS)):
        return True
    return not any(isinstance(part, kinds) for part in module.modules())
