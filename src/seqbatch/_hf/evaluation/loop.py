"""The trainer's evaluation loop on our batches. It runs the model, and we take the results."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from seqbatch._batch.padded.device import to_device
from seqbatch._frameworks import transformers_evaluation as patching
from seqbatch._frameworks.transformers import Overrides
from seqbatch._hf.batching import Batching
from seqbatch._hf.counts import Repeat
from seqbatch._hf.evaluation.batches import EvaluationSet
from seqbatch._hf.evaluation.results import Result, join, mean_loss
from seqbatch._hf.fields import is_encoder_decoder
from seqbatch._hf.weights import LossShape, items_for
from seqbatch._loading.ranks import Ranks
from seqbatch._samples.structure import map_tensors


class Evaluation:
    """`get_eval_dataloader` still gives the trainer's own loader, which the loop then exchanges."""

    def __init__(self, trainer: Any, batching: Batching, shape: Callable[[], LossShape]) -> None:
        self._trainer = trainer
        self._batching = batching
        self._shape = shape
        self._latest: tuple[Any, Any, Any] = None, None, None  # a loader, its set and its collator
        self._sets: list[EvaluationSet] = []

    def install(self, overrides: Overrides) -> None:
        patching.wrap_evaluation(self._trainer, overrides, self._make_loader, self._loop)

    def _make_loader(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        loader = inner(*arguments, **options)
        source = next(iter([*arguments, *options.values()]), None)
        if source is None or isinstance(source, str):
            source = trainer.eval_dataset if source is None else trainer.eval_dataset[source]
        if isinstance(source, IterableDataset) or len(source):
            self._latest = loader, source, trainer.data_collator
        return loader

    def _loop(
        self,
        inner: Any,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        args = self._trainer.args
        arguments = description, prediction_loss_only, ignore_keys, metric_key_prefix
        loader, source, collator = self._latest
        if dataloader is not loader:  # the user has made it
            return inner(dataloader, *arguments)
        if prediction_loss_only is None:
            prediction_loss_only = args.prediction_loss_only
        batching = self._batching.as_lowered(self._trainer)
        if not prediction_loss_only:
            batching = _for_predictions(self._trainer, batching)
        steps = self._set_of(source, collator).load(batching, not prediction_loss_only)
        keeps_outputs = not args.batch_eval_metrics or description == "Prediction"
        run = _Pass(self._trainer, self._shape(), source, steps, keeps_outputs)
        with patching.taking_results(self._trainer, dataloader, run.step):
            output = inner(run, *arguments)
        return run.complete(output, f"{metric_key_prefix}_")

    def _set_of(self, source: Any, collator: Any) -> EvaluationSet:
        """The trainer's own sets and the latest other one keep their lengths and workers."""
        for known in self._sets:
            if known.source is source and known.collator is collator:
                return known
        own = self._trainer.eval_dataset
        own_ids = {*map(id, own.values() if isinstance(own, Mapping) else [own])} - {id(source)}
        self._sets = [known for known in self._sets if id(known.source) in own_ids]
        self._sets.append(EvaluationSet(self._trainer, source, collator))
        return self._sets[-1]


def _for_predictions(trainer: Any, batching: Batching) -> Any:
    """None where the user's code is handed batches, which must then be those that it expects."""
    args = trainer.args
    sees_batches = args.batch_eval_metrics or "loss" in args.include_for_metrics
    if (sees_batches and trainer.compute_metrics) or not args.eval_do_concat_batches:
        return None
    if not getattr(args, "predict_with_generate", False):
        return batching
    sizes = args.eval_batch_size, batching.options.get("batch_size")  # outputs may be long
    return replace(batching, options={**batching.options, "batch_size": min(filter(None, sizes))})


class _Pass:
    """The loader of one pass over a set, which also collects what each batch gives."""

    def __init__(
        self, trainer: Any, shape: LossShape, dataset: Any, steps: Any, keeps_outputs: bool
    ) -> None:
        self._trainer = trainer
        self._shape = shape
        self.dataset = dataset  # as a DataLoader has, for the trainer's log and its callbacks
        self._steps, self._count = steps
        self._keeps_outputs = keeps_outputs
        self._included = trainer.args.include_for_metrics
        self._results: list[Result] = []
        self._has_loss = False
        self._metrics: Any = None  # that the user's function has given

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("A stream has no length.")
        return int(self._count)

    def __iter__(self) -> Iterator[Any]:
        self._following = next(self._steps, None)
        while self._following is not None:
            self._share, batch = self._following
            self._following = next(self._steps, None)
            batch = to_device(batch, self._trainer.args.device)
            yield batch if len(self._share.indices) else Repeat(batch)

    def step(self, inner: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        batch = dict(inputs)  # the trainer may take the labels out
        with patching.on_own_batch(trainer, partial(items_for, trainer, self._shape.items, batch)):
            loss, logits, labels = inner(model, inputs, *arguments, **options)
        is_left = self._share.pads_left and not is_encoder_decoder(trainer.model)
        width = batch["attention_mask"].shape[1] if is_left else 0
        outputs = self._outputs(batch, loss, logits, labels)
        result = Result(self._share, width, *self._mean_and_terms(batch, loss), outputs)
        if trainer.args.batch_eval_metrics and trainer.compute_metrics is not None:
            outputs = join(_gathered([result]), trainer.args)
            outputs = map_tensors(outputs, lambda tensor: tensor.to(trainer.args.device))
            outputs |= {"inputs": inputs} if "inputs" in outputs else {}
            self._compute_metrics(outputs, compute_result=self._following is None)
        self._results.append(result if self._keeps_outputs else result._replace(outputs={}))
        return None, None, None

    def _mean_and_terms(self, batch: Any, loss: Any) -> tuple[float, float]:
        """A loss that is a sum has a term for each sample."""
        samples = len(self._share.indices)
        self._has_loss |= loss is not None
        if loss is None or not samples:
            return np.nan, 0
        if self._shape.terms is None:
            return float(loss.mean()) / samples, samples
        return float(loss.mean()), float(self._shape.terms(batch))

    def _outputs(self, batch: Any, loss: Any, logits: Any, labels: Any) -> dict[str, Any]:
        trainer = self._trainer
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        outputs = {"predictions": logits, "label_ids": labels}
        if "inputs" in self._included and logits is not None:
            outputs["inputs"] = batch[getattr(trainer.model, "main_input_name", "input_ids")]
        if "loss" in self._included and loss is not None:
            outputs["losses"] = loss.repeat(len(self._share.indices))
        return {name: map_tensors(v, Tensor.cpu) for name, v in outputs.items() if v is not None}

    def _compute_metrics(self, outputs: dict[str, Any], **options: bool) -> None:
        from transformers import EvalPrediction

        if outputs.keys() >= {"predictions", "label_ids"}:
            self._metrics = self._trainer.compute_metrics(EvalPrediction(**outputs), **options)

    def complete(self, output: Any, prefix: str) -> Any:
        """`output` is that of the trainer's loop, which has seen no result."""
        from transformers.trainer_pt_utils import nested_numpify
        from transformers.trainer_utils import denumpify_detensorize

        args = self._trainer.args
        if not (results := _gathered(self._results)):
            return output
        outputs = {name: [one.outputs[name] for one in results] for name in results[0].outputs}
        if args.eval_do_concat_batches:
            outputs = join(results, args)
        outputs = nested_numpify(outputs)
        if self._trainer.compute_metrics is not None and not args.batch_eval_metrics:
            self._compute_metrics(outputs)
        metrics = denumpify_detensorize(self._metrics or {})
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        if self._has_loss:
            metrics[f"{prefix}loss"] = mean_loss(results, args.logging_nan_inf_filter)
        return output._replace(
            predictions=outputs.get("predictions"),
            label_ids=outputs.get("label_ids"),
            metrics={**metrics, **output.metrics},
            num_samples=sum(len(one.share.indices) for one in results),
        )


def _gathered(own: list[Result]) -> list[Result]:
    """Collective. Every rank's, step by step, without those that have no samples."""
    steps = zip(*Ranks(None).objects(own), strict=True)
    return [result for step in steps for result in step if len(result.share.indices)]
