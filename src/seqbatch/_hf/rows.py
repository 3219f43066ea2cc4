"""Run a model that padding would change by the rows route, and give its result a batch's form."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch_graphs import never_compiled
from seqbatch._frameworks.transformers import Hooks, sparing_short_clips, temporarily
from seqbatch._hf.counts import Count
from seqbatch._hf.fields import IGNORED, is_encoder_decoder
from seqbatch._hf.steps import as_padded
from seqbatch._nn.layers.run import run_layers
from seqbatch._samples.structure import kind_in_batch, map_tensors, tensors_in, walk


class _Row(nn.Module):
    """What `run_layers` calls for each sample. It gives only the tensors of the model's output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, mask: Tensor, fields: dict[str, Any], run: Any) -> tuple[Tensor, ...]:
        return tuple(tensors_in(run(fields)))


class ByRows:
    """`terms` counts what the model's loss is a mean of. `unrelated` is as in `as_padded`."""

    def __init__(self, trainer: Any, terms: Count | None, unrelated: Collection[str]) -> None:
        self._trainer = trainer
        self._terms = terms
        self._unrelated = unrelated
        self._rows: dict[bool, _Row] = {}  # kept, as `run_layers` remembers their results' axes

    def hooks(self) -> Hooks:
        return {"batch": self.step, "predict": self.step}

    def step(self, inner: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """The model's own `forward` is replaced, so the rows run inside any wrapper of it."""
        own = self._trainer.model
        with ExitStack() as stack:
            if hasattr(own, "generate"):
                generate = partial(self._generate, own.generate, own.forward)
                stack.enter_context(temporarily(own, generate=generate))
            stack.enter_context(sparing_short_clips(own))
            stack.enter_context(self._running(own, dict(inputs)))
            return inner(model, inputs, *arguments, **options)

    def _generate(self, generate: Any, forward: Any, *arguments: Any, **options: Any) -> Any:
        """Only an encoder goes by rows, as the decoder has one cache for the whole batch."""
        model = self._trainer.model
        with temporarily(model, forward=forward), ExitStack() as stack:
            if is_encoder_decoder(model):
                stack.enter_context(self._running(model.get_encoder(), {}))
            return generate(*arguments, **options)

    @contextmanager
    def _running(self, module: nn.Module, batch: Mapping[str, Any]) -> Iterator[None]:
        own = module.forward
        is_whole = module is self._trainer.model
        if is_whole not in self._rows or self._rows[is_whole].model is not module:
            self._rows[is_whole] = _Row(module)

        @wraps(own)
        def forward(*arguments: Any, **options: Any) -> Any:
            options |= dict(zip(inspect.signature(own).parameters, arguments, strict=False))
            return self._call(self._rows[is_whole], own, options, batch)

        with temporarily(module, forward=forward):
            yield

    @never_compiled
    def _call(self, row: _Row, own: Any, given: dict[str, Any], batch: Mapping[str, Any]) -> Any:
        """The trainer's `batch` has the mask and the labels, which its loss may not pass on."""
        given.pop("num_items_in_batch", None)  # so that each row has its own mean
        known = {**batch, **{name: value for name, value in given.items() if value is not None}}
        padded = as_padded(known, self._unrelated)
        if not _takes(own, "attention_mask"):
            given.pop("attention_mask", None)
        if not padded:
            return own(**given)
        outputs = []

        def run(fields: dict[str, Any]) -> Any:
            outputs.append(own(**fields))
            return outputs[-1]

        fields = {name: padded.get(name, one) for name, one in given.items()}
        joined = run_layers(row, padded["attention_mask"], fields, run, route="rows")
        parts = [part for part in walk(outputs[0], (), kind_in_batch) if torch.is_tensor(part[2])]
        values = (
            _plain(value, path) if alone.ndim else self._loss(value, known)
            for value, (path, _, alone) in zip(joined, parts, strict=True)
        )
        return map_tensors(outputs[0], lambda _: next(values))

    def _loss(self, of_rows: Tensor, batch: Mapping[str, Any]) -> Tensor:
        if self._terms is None:
            return of_rows.sum()
        fields = {name: value for name, value in batch.items() if getattr(value, "ndim", 0)}
        rows = ({n: one[row, None] for n, one in fields.items()} for row in range(len(of_rows)))
        terms = torch.stack([torch.as_tensor(self._terms(row)) for row in rows]).to(of_rows.device)
        # A mean of no terms is NaN.
        return (of_rows.masked_fill(terms == 0, 0) * terms).sum() / terms.sum()


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(one.name == name or one.kind is one.VAR_KEYWORD for one in parameters)


def _plain(value: Any, path: tuple[Any, ...]) -> Any:
    """Logits are padded as Trainer pads its predictions, so a softmax over steps skips those."""
    if not isinstance(value, Padded):
        return value
    if not (path and str(path[-1]).endswith("logits")):
        return value.data
    later_axes = [1] * (value.data.ndim - value.mask.ndim)
    return value.data.masked_fill(~value.mask.view(*value.mask.shape, *later_axes), IGNORED)
