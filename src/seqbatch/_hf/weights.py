"""Make every loss term of an optimizer step count the same, whatever the model does about it."""

from collections import deque
from typing import Any

from torch import Tensor

from seqbatch._hf.fields import IGNORED, is_causal
from seqbatch._loop.loss_weights import weights_of_step


class LossWeights:
    """Many models take `num_items_in_batch` and ignore it. Without it, all give a mean."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._weights = trainer, deque[float]()
        self._weight: float | None = None  # during a training step
        model = trainer.accelerator.unwrap_model(trainer.model)
        self._shifts = is_causal(model)
        is_ctc = any("CTC" in type(module).__name__ for module in model.modules())
        self._ctc_reduction = getattr(model.config, "ctc_loss_reduction", None) if is_ctc else None

    def install(self) -> None:
        trainer = self._trainer
        # Those divide by the step's count themselves.
        if not (trainer.compute_loss_func or getattr(trainer, "loss_is_scaled_for_ga", None)):
            for name in ("get_batch_samples", "training_step", "compute_loss"):
                setattr(trainer, name, getattr(self, name))

    def _count(self, batch: Any) -> Any:
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor) or self._ctc_reduction:
            return len(next(value for value in batch.values() if getattr(value, "ndim", 0)))
        is_shifted = self._shifts and labels.ndim > 1 and "shift_labels" not in batch
        return ((labels[..., 1:] if is_shifted else labels) != IGNORED).sum()

    def get_batch_samples(self, *arguments: Any, **options: Any) -> tuple[list[Any], None]:
        trainer = self._trainer
        batches, _ = type(trainer).get_batch_samples(trainer, *arguments, **options)
        weights = weights_of_step([self._count(batch) for batch in batches])
        is_sum, ranks = self._ctc_reduction == "sum", trainer.args.world_size
        self._weights = deque(ranks if is_sum else weight for weight in weights)
        return batches, None

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        self._weight = self._weights.popleft() if self._weights else None
        try:
            return type(self._trainer).training_step(self._trainer, *arguments, **options)
        finally:
            self._weight = None

    def compute_loss(self, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        loss = type(trainer).compute_loss(trainer, *arguments, **options)
        if self._weight is None or not isinstance(loss, Tensor):
            return loss
        loss = loss if self._weight else loss.nan_to_num()  # a mean of no terms
        return loss * self._weight * trainer.current_gradient_accumulation_steps
