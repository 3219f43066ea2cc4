"""A step as an autograd function, which leaves the gradients of its weights to one shared node.

torch builds a whole gradient for each weight at each step, and adds them up. Here a step only sets
its input and its product's gradient aside. Every step also takes a token, which is the result of
the node that stands for the weights. So autograd runs that node after them, however many it runs.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from seqbatch._frameworks.torch import has_memory, version_of, why_operators_are_needed
from seqbatch._frameworks.torch_backward import kept_for_this_pass
from seqbatch._frameworks.torch_graphs import never_compiled
from seqbatch._nn.rnn.native.buffers import allocate_private
from seqbatch._nn.rnn.route import State
from seqbatch._nn.rnn.steps import launch
from seqbatch._nn.rnn.steps.launch import KERNELS, Step

MOST_ROWS = (
    512  # that are set aside. Their product is then at full speed, so more only take memory.
)

_tokens: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()  # the steps keep them alive


def run(mode: str, step: Step) -> State:
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in step):
        results: State = _Step.apply(mode, _token_for(step[1:5]), *step)
        return results
    return launch.forward(KERNELS[mode].worker, mode, step)[0]


def _token_for(weights: tuple[Any, ...]) -> Tensor:
    """Steps share a token if their weights' gradients go to the same places."""
    key = tuple(
        w is not None and w.requires_grad and (w.grad_fn or id(w), w.output_nr, w.data_ptr())
        for w in weights
    )
    token = _tokens.get(key)
    if token is None:
        token = _tokens[key] = _Weights.apply(*weights)
    return token


class _Sums:
    """The gradients of a weight and its bias, over the steps of one backward pass."""

    def __init__(self) -> None:
        self._aside: list[Tensor] = []
        self._rows = 0
        self._weight: Any = None
        self._bias: Any = None

    def add(self, x: Tensor, gradient: Tensor) -> None:
        if not self._aside:
            widths = x.shape[1], gradient.shape[1]
            self._aside = [allocate_private(MOST_ROWS * width).view(-1, width) for width in widths]
        rows = len(x)
        if self._rows + rows > MOST_ROWS:
            self.totals()
        for aside, new in zip(self._aside, (x, gradient), strict=True):
            aside[self._rows : self._rows + rows] = new
        self._rows += rows

    def totals(self) -> tuple[Any, Any]:
        if self._rows:
            x, gradient = (aside[: self._rows] for aside in self._aside)
            if self._weight is None:
                self._weight = torch.mm(
                    gradient.T, x, out=x.new_empty(gradient.shape[1], x.shape[1])
                )
                self._bias = gradient.sum(0)
            else:
                self._weight.addmm_(gradient.T, x)
                self._bias += gradient.sum(0)
            self._rows = 0
        return self._weight, self._bias


def _sums_of(node: Any) -> list[_Sums]:
    """For the product with x and that with h. They belong to this pass, which may never end well."""
    sums: list[_Sums] = kept_for_this_pass().setdefault(node, [])
    if not sums:
        sums += _Sums(), _Sums()
    return sums


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Any) -> Tensor:
        return torch.empty(0)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, _: Any) -> Any:
        found = [total for sums in kept_for_this_pass().pop(ctx, ()) for total in sums.totals()]
        pairs = zip(found or [None] * 4, ctx.needs_input_grad, strict=True)
        return tuple(gradient if is_needed else None for gradient, is_needed in pairs)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mode: str, token: Tensor, *tensors: Any) -> State:
        results, record = launch.forward(KERNELS[mode].worker, mode, Step(*tensors))
        ctx.mode = mode
        ctx.token = token
        ctx.set_materialize_grads(False)
        # As in torch, a bias may change in place, and so may a factor whose partner is constant.
        needed = Step(*ctx.needs_input_grad[2:])
        are_saved = Step(needed.weight_ih, needed.x, False, needed.h, False, needed.weight_hh, True)
        pairs = list(zip(tensors, are_saved, strict=True))
        ctx.save_for_backward(record, *(t if is_saved else None for t, is_saved in pairs))
        ctx.others = [None if is_saved else t for t, is_saved in pairs]
        ctx.versions = _versions(ctx.others)
        return results

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Any) -> Any:
        record, *saved = ctx.saved_tensors
        step = Step(*(a if b is None else b for a, b in zip(saved, ctx.others, strict=True)))
        needed = Step(*ctx.needs_input_grad[2:])
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return (None,) * (2 + len(step))
        if torch.is_grad_enabled() or why_operators_are_needed() or not all(map(has_memory, given)):
            return None, None, *_differentiate_again(ctx, step, gradients)
        (to_x, to_h, to_c), to_products = launch.backward(
            KERNELS[ctx.mode].worker, ctx.mode, step, record, gradients, bool(needed.x)
        )
        wanted = needed.weight_ih or needed.bias_ih, needed.weight_hh or needed.bias_hh
        for side in (0, 1):
            if wanted[side]:
                _sums_of(ctx.token.grad_fn)[side].add((step.x, step.h)[side], to_products[side])
        return None, None, *Step(to_x, None, None, h=to_h, c=to_c)


def _versions(tensors: list[Any]) -> list[int | None]:
    return [version_of(tensor) for tensor in tensors if tensor is not None]


def _differentiate_again(ctx: Any, step: Step, gradients: Any) -> list[Tensor | None]:
    """By torch's operators, as the kernel can neither `create_graph` nor batch gradients."""
    if _versions(ctx.others) != ctx.versions:
        raise RuntimeError(
            "An input or a weight of a sped-up layer was changed in place, and this backward pass "
            "needs its old values. Change a clone, or call speed_up_rnns(model, undo=True)."
        )
    needed = ctx.needs_input_grad[2:]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        step = Step(*(t if t is None else t.view_as(t) for t in step))  # now no two are the same
        results = launch.by_torch(ctx.mode, step)
    pairs = zip(results, gradients, strict=True)
    given = [torch.zeros_like(result) if g is None else g for result, g in pairs]
    wanted = [tensor for tensor, is_needed in zip(step, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(results, wanted, given, create_graph=create_graph))
    return [next(found) if is_needed else None for is_needed in needed]
