"""`UnbiasedLoss`."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._base.pickling import Pickled, Values
from seqbatch._base.weighting import Number, RunningMean, weighers
from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch import EXTRA_STATE, AdaptsStateDict
from seqbatch._frameworks.torch_graphs import never_compiled
from seqbatch._nn import modes
from seqbatch._nn.losses import terms
from seqbatch._nn.losses.ctc.loss import ctc_loss, is_ctc
from seqbatch._nn.losses.masked import ignore_index, loss_of_rows, paired_rows

_is_inside_another = ContextVar("is_inside_another", default=False)


class UnbiasedLoss(Pickled, AdaptsStateDict):
    """A mean loss in which each term counts the same, whichever batch it falls into.

    Bucketed batches differ in their number of loss terms, so a plain mean gives the terms of a
    small batch too much weight. In training, this module returns the mean times `scale`: the
    batch's number of terms, over the mean number in its training calls so far. Padding and ignored
    labels do not count, class weights count by their sum, and CTC counts rows.

    In evaluation mode, without gradients, or under a `Trainer` that seqbatch weights, it returns
    the plain mean and remembers nothing. Inside `with_loss_weights` it is an error. The running
    mean is in the `state_dict`, so give each loss an instance of its own. A checkpoint without the
    running mean loads too. Each rank keeps its own mean, so the module never communicates.

    Args:
        loss_fn: a mean loss of (prediction, target), as for `masked_loss`. `ignore_index` and class
            weights are read from a module or a `functools.partial`. A loss that is not torch's own
            is tried once on duplicated rows, which waits for the device.

    Examples:
        >>> criterion = UnbiasedLoss(nn.L1Loss())
        >>> criterion(torch.zeros(1, 3), Padded.from_lengths(torch.ones(1, 3), [3]))
        tensor(1.)
        >>> criterion(torch.zeros(1, 3), Padded.from_lengths(torch.ones(1, 3), [1]))
        tensor(0.5000)
        >>> criterion.scale  # one term, where the mean is two
        0.5
    """

    _ENCODED = ("_mean", "_is_torchs", "_is_mean", "_was_padded")

    def __init__(self, loss_fn: Callable[..., Tensor]) -> None:
        super().__init__()
        if isinstance(loss_fn, type) or not callable(loss_fn):
            raise TypeError(
                "loss_fn must be a loss function or module, like nn.CrossEntropyLoss(), but is "
                f"{loss_fn!r:.60}."
            )
        self.loss_fn = loss_fn
        self._mean = RunningMean()  # no buffer: DDP would overwrite it, and `half` would round it
        self._is_torchs = terms.is_known_mean(loss_fn)
        self._is_mean = self._is_torchs
        self._was_padded: bool | None = None

    @property
    def scale(self) -> Number:
        """The factor of the latest training call. Multiply a clipping threshold by it.

        It is a float. Where labels were counted on a GPU, it is one number in a tensor there.
        """
        return self._mean.scale

    @never_compiled
    def forward(self, prediction: Padded | Tensor, target: Padded | Tensor) -> Tensor:
        """The mean loss over the real steps, times `scale` in training.

        Args:
            prediction: as for `masked_loss`, or a plain tensor with a row for each sample.
            target: likewise. Two plain tensors are taken to have no padding, except ignored labels.
        """
        is_padded = isinstance(target, Padded) or isinstance(prediction, Padded)
        if not is_padded:
            _check_plain(prediction, target)
        is_weighted = self.training and torch.is_grad_enabled() and not _is_inside_another.get()
        if is_weighted and (weighers or is_padded is not self._was_padded):
            is_weighted = self._may_weight(is_padded)
        if self._is_torchs:
            # `self.loss_fn` finds a submodule only after a slow, failed look-up.
            loss_fn = vars(self).get("loss_fn") or self.__getattr__("loss_fn")
            loss, count = _loss_and_terms(loss_fn, prediction, target)
        else:
            loss, count = self._checked_loss_and_terms(prediction, target, is_weighted)
        if not is_weighted:
            return loss
        if self._was_padded is None:  # setting a module's attribute is slow
            self._was_padded = is_padded
        scale = self._mean.add(count)
        return loss.mul(scale if isinstance(scale, float) else scale.to(loss))

    def _may_weight(self, is_padded: bool) -> bool:
        """For a first call, a change of targets, or a batch that something else weights."""
        if "Trainer" in weighers:
            return False
        if weighers:
            raise RuntimeError(
                "UnbiasedLoss was called inside a loop over with_loss_weights, so this batch would "
                "be weighted twice. Use masked_loss there, or loop over the loader itself. If you "
                "have left that loop early, delete or close its iterator."
            )
        if self._was_padded not in (None, is_padded):
            kinds = ["plain tensors", "a Padded"]
            raise ValueError(
                f"This UnbiasedLoss has been given {kinds[not is_padded]}, and now gets "
                f"{kinds[is_padded]}. It keeps the usual number of terms of one loss, so give "
                "each loss an UnbiasedLoss of its own."
            )
        return True

    def _checked_loss_and_terms(
        self, prediction: Any, target: Any, is_weighted: bool
    ) -> tuple[Tensor, Number]:
        """For the user's own loss, which may be no mean, or may call another `UnbiasedLoss`."""
        inside = _is_inside_another.set(True)
        try:
            loss, count = _loss_and_terms(self.loss_fn, prediction, target)
            terms.require_one_number(loss)
            if is_weighted and not (self._is_mean or is_ctc(self.loss_fn)):
                rows = paired_rows(self.loss_fn, prediction, target)
                with modes.left_as_found(self), modes.on_copied_buffers(self):
                    self._is_mean = terms.proves_a_mean(self.loss_fn, *rows)
        finally:
            _is_inside_another.reset(inside)
        return loss, count

    def get_extra_state(self) -> Tensor:
        """The running mean, which torch puts in the `state_dict`."""
        return torch.tensor(self._mean.state(), dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the running mean. `load_state_dict` calls this.

        Args:
            state: from `get_extra_state`.
        """
        self._mean.load(state.tolist())

    def _adapt_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """A checkpoint from before the loss was wrapped loads too, with its class weights."""
        state_dict.setdefault(prefix + EXTRA_STATE, self.get_extra_state())
        for name in self.loss_fn.state_dict() if isinstance(self.loss_fn, nn.Module) else ():
            if name != EXTRA_STATE and prefix + name in state_dict:
                state_dict[f"{prefix}loss_fn.{name}"] = state_dict.pop(prefix + name)

    def _encode(self) -> Values:
        return {
            "mean": self._mean.state(),
            "scale": float(self.scale),
            "is_mean": self._is_mean,
            "was_padded": self._was_padded,
        }

    def _decode(self, values: Values) -> None:
        nn.Module.__setstate__(self, {})  # adds the attributes that an older torch lacked
        self._mean = RunningMean()
        self._mean.load(values["mean"])
        self._mean.scale = values["scale"]
        self._is_torchs = terms.is_known_mean(self.loss_fn)
        self._is_mean = values["is_mean"]
        self._was_padded = values["was_padded"]


def _loss_and_terms(loss_fn: Any, prediction: Any, target: Any) -> tuple[Tensor, Number]:
    if is_ctc(loss_fn):
        return ctc_loss(loss_fn, prediction, target), len(prediction.data)
    predicted, wanted = paired_rows(loss_fn, prediction, target)
    if (values := terms.count_values(loss_fn, wanted)) is not None:
        return loss_of_rows(loss_fn, predicted, wanted), values
    count = terms.count_labels(loss_fn, wanted)
    if terms.class_weights(loss_fn) is not None:
        # Where all the labels have a weight of 0, torch's gradient is NaN.
        wanted = wanted.long().masked_fill(torch.as_tensor(count == 0), ignore_index(loss_fn))
    return loss_of_rows(loss_fn, predicted, wanted), count


def _check_plain(prediction: Any, target: Any) -> None:
    """Where neither is a `Padded`, they must be tensors with the same rows."""
    for name, value in {"prediction": prediction, "target": target}.items():
        if not isinstance(value, Tensor) or not value.ndim:
            raise TypeError(
                f"{name} must be a Padded, or a tensor with a row for each sample, but is "
                f"{value!r:.60}."
            )
    if len(prediction) != len(target):
        raise ValueError(
            f"prediction has {len(prediction)} rows, but target has {len(target)}. Both must have "
            "one for each sample."
        )
