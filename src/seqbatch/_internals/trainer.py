"""How transformers' `Trainer` removes the columns that a model does not take."""

import sys
from collections.abc import Iterable
from typing import Any


def _private(trainer: Any, name: str) -> Any:
    if not hasattr(trainer, name):
        raise RuntimeError(
            f"seqbatch needs Trainer.{name}, which transformers "
            f"{sys.modules['transformers'].__version__} lacks. Upgrade seqbatch, or install an "
            "earlier transformers."
        )
    return getattr(trainer, name)


def keep_columns(trainer: Any, columns: Iterable[str]) -> None:
    """Trainer would remove them, as the model does not take them."""
    _private(trainer, "_set_signature_columns_if_needed")()
    known = _private(trainer, "_signature_columns")
    trainer._signature_columns = [*dict.fromkeys([*known, *columns])]


def without_unused_columns(trainer: Any, dataset: Any) -> Any:
    """For a dataset of the `datasets` library."""
    return _private(trainer, "_remove_unused_columns")(dataset, description="training")


def collator_without_unused_columns(trainer: Any, collator: Any) -> Any:
    """For any other dataset."""
    return _private(trainer, "_get_collator_with_removed_columns")(collator, description="training")
