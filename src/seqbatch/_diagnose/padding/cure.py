"""Find the call of `run_layers` that stands in for the user's own call of the model."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqbatch._batch.padded.padded import Padded
from seqbatch._nn.layers.run import run_layers
from seqbatch._samples.structure import CONTAINERS, MAX_DEPTH, Kind, children, kind_in_batch


class Recipe(NamedTuple):
    """A value that is made from a batch."""

    code: str
    make: Callable[[Any], Any]

    def then(self, template: str, step: Callable[[Any], Any]) -> "Recipe":
        return Recipe(template.format(x=self.code), lambda batch: step(self.make(batch)))


def cure_for(model: nn.Module, forward: Callable[[Any], Any], batch: Any) -> Recipe | None:
    """It has not been tried. There is none if an argument of the model is no part of the batch."""
    calls: list[Any] = []
    with model.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True):
        forward(batch)
    if len(calls) != 1:
        return None
    args, kwargs = calls[0]
    known = [(recipe, recipe.make(batch)) for recipe in _recipes(batch)]
    found = {name: _recipe_of(value, known) for name, value in (*enumerate(args), *kwargs.items())}
    recipes = {name: recipe for name, recipe in found.items() if recipe is not None}
    if not recipes or len(recipes) < len(found):
        return None
    if not args:  # the first is positional in any model that run_layers can call
        recipes = {0: recipes.pop(next(iter(recipes))), **recipes}

    def run(batch: Any) -> Any:
        values: dict[Any, Any] = {name: recipe.make(batch) for name, recipe in recipes.items()}
        positional = [values.pop(name) for name in recipes if isinstance(name, int)]
        return run_layers(model, *positional, **values)

    words = [f"{name}=" * isinstance(name, str) + recipe.code for name, recipe in recipes.items()]
    return Recipe(f"run_layers(model, {', '.join(words)})", run)


def _recipe_of(value: Any, known: list[tuple[Recipe, Any]]) -> Recipe | None:
    if value is None or isinstance(value, bool | int | float | str):
        return Recipe(repr(value), lambda _: value)
    data = value.data if isinstance(value, Padded) else value
    for recipe, made in known if isinstance(data, Tensor) else []:
        other = made.data if isinstance(made, Padded) else made
        is_alike = (other.shape, other.dtype, other.device) == (data.shape, data.dtype, data.device)
        if is_alike and torch.allclose(other, data, rtol=0, atol=0, equal_nan=True):
            return recipe
    return None


def _recipes(batch: Any) -> Iterator[Recipe]:
    """The usual arguments of a model. Those that are a `Padded` come first."""
    fields = list(_fields(Recipe("batch", lambda batch: batch), batch))
    tensors = [(recipe, value) for recipe, value in fields if isinstance(value, Tensor)]
    batches = [recipe for recipe, value in fields if isinstance(value, Padded)]
    for recipe in [*batches, *_wrapped(tensors)]:
        yield from _forms_of(recipe, recipe.make(batch).data.ndim)
    yield from (recipe for recipe, _ in tensors)


def _fields(recipe: Recipe, value: Any, depth: int = 0) -> Iterator[tuple[Recipe, Any]]:
    kind = kind_in_batch(value, (), (Padded,))
    if kind not in CONTAINERS or depth == MAX_DEPTH:
        yield recipe, value
        return
    for name, child in children(value, kind).items():
        is_attribute = kind in (Kind.NAMED_TUPLE, Kind.DATACLASS)
        code = f"{recipe.code}.{name}" if is_attribute else f"{recipe.code}[{name!r}]"

        def make(batch: Any, name: Any = name) -> Any:
            return children(recipe.make(batch), kind)[name]

        yield from _fields(Recipe(code, make), child, depth + 1)


def _wrapped(tensors: list[tuple[Recipe, Tensor]]) -> Iterator[Recipe]:
    """A plain padded tensor as a `Padded`, where the batch has its mask or its lengths."""
    for source, given in tensors:
        if given.is_floating_point() or not given.numel():
            continue
        is_mask = given.ndim == 2 and given.max() == 1 and given.min() == 0
        if not (is_mask or given.ndim == 1):
            continue
        lengths = source.then("{x}.sum(1)", lambda mask: mask.sum(1)) if is_mask else source
        width = given.shape[1] if is_mask else int(given.max())
        side = "left" if is_mask and not given[:, 0].all() else "right"
        for recipe, data in tensors:
            if data.shape[:2] == (len(given), width):
                yield _from_lengths(recipe, lengths, side)


def _from_lengths(data: Recipe, lengths: Recipe, side: Any) -> Recipe:
    option = ', side="left"' if side == "left" else ""
    return Recipe(
        f"Padded.from_lengths({data.code}, {lengths.code}{option})",
        lambda batch: Padded.from_lengths(data.make(batch), lengths.make(batch), side=side),
    )


def _forms_of(padded: Recipe, rank: int) -> Iterator[Recipe]:
    yield padded
    if rank > 2:
        yield padded.then("{x}.transpose(1, 2)", lambda x: x.transpose(1, 2))
    yield padded.then("{x}.lengths", lambda x: x.lengths)
    yield padded.then("{x}.with_data({x}.mask)", lambda x: x.with_data(x.mask))
    yield padded.then("{x}.with_data({x}.mask.long())", lambda x: x.with_data(x.mask.long()))
    yield padded.then("{x}.with_data({x}.padding_mask)", lambda x: x.with_data(x.padding_mask))
    if rank == 2:
        with_channel = "{x}.with_data({x}.data[..., None]).transpose(1, 2)"
        yield padded.then(with_channel, lambda x: x.with_data(x.data[..., None]).transpose(1, 2))
