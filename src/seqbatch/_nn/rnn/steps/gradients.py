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
from seqbatch._frameworks.torch_backward import kept_for_this_pass, this_pass_runs
from seqbatch._frameworks.torch_graphs import never_compiled
from seqbatch._nn.rnn.route import State
from seqbatch._nn.rnn.steps import launch
from seqbatch._nn.rnn.steps.launch import KERNELS, Step

# The product of this many rows is at full speed, so setting more aside would only take memory.
_MOST_ROWS = 512

_tokens: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()  # the steps keep them alive


def attach(mode: str, step: Step, results: State, record: Tensor | None) -> State:
    """The kernel's results, as part of the autograd graph if they need gradients."""
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in step)):
        return results
    # torch does not save the input of a frozen weight, so the caller may change it in place.
    if not step.weight_ih.requires_grad:
        step = step._replace(x=step.x.clone())
    if step.h is not None and not step.weight_hh.requires_grad:
        step = step._replace(h=step.h.clone())
    token = _token_for(step[1:5])
    attached: State = _Step.apply((mode, results, record), token, *step)  # type: ignore[no-untyped-call]
    return attached


def _token_for(weights: tuple[Any, ...]) -> Tensor:
    """Steps share a token if their weights' gradients go to the same places."""
    key = tuple(
        w is not None and w.requires_grad and (w.grad_fn or id(w), w.output_nr, w.data_ptr())
        for w in weights
    )
    token = _tokens.get(key)
    if token is None:
        token = _tokens[key] = _Weights.apply(key, *weights)  # type: ignore[no-untyped-call]
    return token


class _Sums:
    """The gradients of a weight and its bias, over the steps of one backward pass."""

    def __init__(self) -> None:
        self._inputs: list[Tensor] = []  # none for a frozen weight
        self._gradients: list[Tensor] = []
        self._rows = 0
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None

    def add(self, x: Tensor, gradient: Tensor, for_weight: bool) -> None:
        if for_weight:
            self._inputs.append(x)
        self._gradients.append(gradient)
        self._rows += x.shape[0]
        if self._rows >= _MOST_ROWS:
            self.totals()

    def totals(self) -> tuple[Tensor | None, Tensor | None]:
        if self._gradients:
            gradient = torch.cat(self._gradients)
            self._bias = gradient.sum(0) + (0 if self._bias is None else self._bias)
            if self._inputs:
                x = torch.cat(self._inputs)
                if self._weight is None:  # with `out`, autocast leaves the product alone
                    self._weight = torch.mm(gradient.T, x, out=x.new_empty(0))
                else:
                    self._weight.addmm_(gradient.T, x)
            self._inputs.clear()
            self._gradients.clear()
            self._rows = 0
        return self._weight, self._bias


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: Any, *weights: Any) -> Tensor:
        ctx.key = key
        return torch.empty(0)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, _: Any) -> Any:
        # Autograd runs old nodes last, so the next batch's steps get a new one.
        _tokens.pop(ctx.key, None)
        found = [total for sums in kept_for_this_pass().pop(ctx, ()) for total in sums.totals()]
        pairs = zip(found or [None] * 4, ctx.needs_input_grad[1:], strict=True)
        return None, *(gradient if is_needed else None for gradient, is_needed in pairs)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, done: tuple[str, State, Any], token: Tensor, *tensors: Any) -> State:
        ctx.mode, results, record = done
        ctx.token = token
        ctx.set_materialize_grads(False)
        # As in torch, a bias may change in place, and so may a weight whose input is constant.
        needed = Step(*ctx.needs_input_grad[2:])
        pairs = list(
            zip(tensors, (True, needed.x, False, needed.h, False, True, True), strict=True)
        )
        ctx.save_for_backward(record, *[t if is_saved else None for t, is_saved in pairs])
        ctx.others = [None if is_saved else t for t, is_saved in pairs]
        ctx.versions = _versions(ctx.others)
        return results

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Any) -> Any:
        record, *saved = ctx.saved_tensors
        step = Step(*[a if b is None else b for a, b in zip(saved, ctx.others, strict=True)])
        needed = Step(*ctx.needs_input_grad[2:])
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return (None,) * (2 + len(step))
        if torch.is_grad_enabled() or why_operators_are_needed() or not all(map(has_memory, given)):
            return None, None, *_differentiate_again(ctx, step, gradients)
        (to_x, to_h, to_c), to_products = launch.backward(
            KERNELS[ctx.mode].worker, ctx.mode, step, record, gradients, bool(needed.x)
        )
        node = ctx.token.grad_fn
        if node is not None and this_pass_runs(node):
            kept = kept_for_this_pass()  # which ends with the pass, however that ends
            sums = kept.get(node) or kept.setdefault(node, (_Sums(), _Sums()))
            sums[0].add(step.x, to_products[0], bool(needed.weight_ih))
            if step.h is not None:
                sums[1].add(step.h, to_products[1], needed.weight_hh)
        return None, None, to_x, None, None, None, None, to_h, to_c


def _versions(tensors: list[Any]) -> list[int | None]:
    return [version_of(tensor) for tensor in tensors if tensor is not None]


def _differentiate_again(ctx: Any, step: Step, gradients: Any) -> list[Tensor | None]:
    """By torch's operators, as the kernel can neither `create_graph` nor batch gradients."""
    if _versions(ctx.others) != ctx.versions:
        raise RuntimeError(
            "A weight of a sped-up layer was changed in place, and this backward pass needs its "
            "old values. Change it after the pass, or call speed_up_rnns(model, undo=True)."
        )
    needed = ctx.needs_input_grad[2:]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # As views, the tensors are distinct even if one is another, or was computed from it.
        step = Step._make(t if t is None else t.view_as(t) for t in step)
        results = launch.by_torch(ctx.mode, step)
    pairs = zip(results, gradients, strict=True)
    given = [torch.zeros_like(result) if g is None else g for result, g in pairs]
    wanted = [tensor for tensor, is_needed in zip(step, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(results, wanted, given, create_graph=create_graph))
    return [next(found) if is_needed else None for is_needed in needed]
