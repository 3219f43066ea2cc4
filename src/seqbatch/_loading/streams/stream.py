"""`BucketStream` and `BinPackStream`."""

from collections.abc import Iterable
from typing import Any, Literal

from seqbatch._base.arguments import require_choice, require_positive
from seqbatch._base.pickling import Values
from seqbatch._loading.streams.base import Stream
from seqbatch._loading.streams.batching import Bins, Buckets
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planning import CostFunction, MaxTokens, Oversize
from seqbatch._samples.scan.measure import Key, Measurer


class BucketStream(Stream):
    """Lists of samples of similar length, from any iterable. Each sample comes out once.

    Use it as `DataLoader(stream, batch_size=None, collate_fn=PadCollator())`.

    Args:
        source: the samples. Sharding among workers and ranks is its job.
        batch_size: the most samples in a batch.
        max_tokens: the most that count × longest may be. Give this, `batch_size` or both.
        key: the field to measure, or a function of the sample, as in `scan_lengths`.
        axis: that field's length axis.
        buffer_size: the most samples that it holds.
        seed: with the epoch, it decides the batches.
        oversize: for a sample over `max_tokens`: an "error", a batch "alone", or "skip".
        cost: from an array of lengths to (n,) costs, which `max_tokens` then counts instead.

    Examples:
        >>> stream = BucketStream([[1], [2, 2, 2], [3], [4, 4, 4]], batch_size=2)
        >>> sorted(sorted(batch) for batch in stream)
        [[[1], [3]], [[2, 2, 2], [4, 4, 4]]]
    """

    def __init__(
        self,
        source: Iterable[Any],
        batch_size: int | None = None,
        *,
        max_tokens: MaxTokens = None,
        key: Key = None,
        axis: int = 0,
        buffer_size: int = 10_000,
        seed: int = 0,
        oversize: Oversize = "error",
        cost: CostFunction = None,
    ) -> None:
        options = make_plan_options(batch_size, max_tokens=max_tokens, seed=seed, oversize=oversize)
        super().__init__(source, Buckets, options, Measurer(key, axis), buffer_size, cost)

    def _arguments(self) -> Values:
        options = self._config.options
        caps = {"batch_size": options.batch_size, "max_tokens": options.max_tokens}
        return super()._arguments() | caps

    def _decode(self, values: Values) -> None:
        BucketStream.__init__(self, **values["arguments"])
        super()._decode(values)


class BinPackStream(Stream):
    """Lists of samples whose lengths sum to at most `max_tokens`, from any iterable.

    It is for a collator that does not pad, such as `hf.FlatCollator`. Epochs and resuming are as
    in `BucketStream`.

    Args:
        source: the samples. Sharding among workers and ranks is its job.
        max_tokens: the most that a batch's lengths may sum to.
        key: the field to measure, or a function of the sample, as in `scan_lengths`.
        axis: that field's length axis.
        buffer_size: the most samples that it holds.
        seed: with the epoch, it decides the batches.
        oversize: for a sample over `max_tokens`: an "error", a batch "alone", "skip", or "split"
            into several that fit. Every field that is as long as the measured one is cut with it.
        cost: from an array of lengths to (n,) costs, which `max_tokens` then counts instead.

    Examples:
        >>> stream = BinPackStream([[1, 2, 3, 4, 5, 6], [7, 8]], max_tokens=4, oversize="split")
        >>> sorted(sorted(batch) for batch in stream)
        [[[1, 2, 3, 4]], [[5, 6], [7, 8]]]
    """

    def __init__(
        self,
        source: Iterable[Any],
        *,
        max_tokens: float,
        key: Key = None,
        axis: int = 0,
        buffer_size: int = 10_000,
        seed: int = 0,
        oversize: Oversize | Literal["split"] = "error",
        cost: CostFunction = None,
    ) -> None:
        splits = (
            require_choice("oversize", oversize, ("error", "alone", "skip", "split")) == "split"
        )
        options = make_plan_options(
            max_tokens=require_positive("max_tokens", max_tokens),
            seed=seed,
            oversize="error" if splits else oversize,
        )
        super().__init__(source, Bins, options, Measurer(key, axis), buffer_size, cost, splits)

    def _arguments(self) -> Values:
        [max_tokens] = self._config.options.max_tokens or ()
        return super()._arguments() | {"max_tokens": max_tokens}

    def _decode(self, values: Values) -> None:
        BinPackStream.__init__(self, **values["arguments"])
        super()._decode(values)
