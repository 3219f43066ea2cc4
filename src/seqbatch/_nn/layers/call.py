"""One call of `run_layers`: the module, and its arguments for the whole batch."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqbatch._base.messages import counted, printable
from seqbatch._batch.padded.layout import layout_of
from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch_graphs import is_in_graph
from seqbatch._samples.structure import field_name, kind_in_batch, map_tensors, walk

GAPS = (
    "run_layers needs each row's real steps together for this model, but the mask has gaps. For a "
    "ragged batch, run the layers on padded.inner()."
)
_kind_at = partial(kind_in_batch, whole=(Padded,))


class Call(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]  # the first is a `Padded`
    kwargs: dict[str, Any]
    causal: bool

    @property
    def padded(self) -> Padded:
        return self.args[0]  # type: ignore[no-any-return]

    def inputs(self) -> list[Padded | Tensor]:
        """Each `Padded` and each other tensor, in the order in which `changed` meets them."""
        return [value for _, value in _inputs_in((self.args, self.kwargs))]

    def changed(self, change: Callable[[Any], Any]) -> "Call":
        """With `change` applied to each input. An argument that holds none stays as it is."""

        def of_argument(value: Any) -> Any:
            if isinstance(value, (Padded, Tensor)):  # torch.compile cannot trace a union
                return change(value)
            return map_tensors(value, change, (Padded,)) if [*_inputs_in(value)] else value

        args = tuple([of_argument(value) for value in self.args])
        kwargs = {name: of_argument(value) for name, value in self.kwargs.items()}
        return Call(self.module, args, kwargs, self.causal)

    def run(self) -> Any:
        return self.module(*self.args, **self.kwargs)

    def check(self) -> None:
        """Raise unless each input has one row for each sample, and can be cut to its steps."""
        if len(self.args) == 1 and not self.kwargs:
            return
        rows = self.padded.data.shape[0]
        batches = [value for value in self.inputs() if isinstance(value, Padded)]
        for path, value in _inputs_in({**dict(enumerate(self.args)), **self.kwargs}):
            data = value.data if isinstance(value, Padded) else value
            if not data.ndim or data.shape[0] != rows:
                raise ValueError(
                    f"{self._name_of(path)} has shape {tuple(data.shape)}, but each tensor that "
                    f"run_layers passes on needs one row for each sample, and the batch has "
                    f"{counted(rows, 'sample')}. To give all of them the same tensor, pass "
                    "tensor.expand(len(padded.lengths), *tensor.shape)."
                )
            if data is value and any(_is_mask_of(batch, data) for batch in batches):
                raise ValueError(
                    f"{self._name_of(path)} is a bare mask, which would keep its padding while the "
                    "samples lose theirs. Wrap it, as in padded.with_data(padded.mask)."
                )

    def _name_of(self, path: tuple[Any, ...]) -> str:
        name = path[0]
        if isinstance(name, int):
            names = positional_names(self.module)
            name = names[name] if name < len(names) else f"args[{name - 1}]"
        return f"The argument {printable(repr(field_name((name, *path[1:]))))}"


def positional_names(module: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # a scripted module has none
        return []
    return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]


def _inputs_in(value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for path, _, field in walk(value, (), _kind_at):
        if isinstance(field, (Padded, Tensor)):
            yield path, field


def _is_mask_of(padded: Padded, tensor: Tensor) -> bool:
    """Or its inverse, in any dtype, and with or without its axes of size 1."""
    if tensor is padded.mask or is_in_graph():
        return tensor is padded.mask
    if tensor.ndim < 2 or tensor.squeeze().shape != padded.mask.squeeze().shape:
        return False
    mask = layout_of(*padded).mask.flatten()
    if tensor.dtype != torch.bool and mask.all():  # then ones or zeros may mean anything
        return False
    values = tensor.detach().flatten().cpu()
    return bool((values == mask).all() or (values == ~mask).all())
