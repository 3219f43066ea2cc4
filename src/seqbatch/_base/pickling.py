"""Public classes pickle as a version and plain values, so their private attributes may change."""

from typing import Any, ClassVar, SupportsIndex

from seqbatch._base.messages import ignoring
from seqbatch._base.old_layouts import read_old_layout

FORMAT_VERSION = 1
_KEY = "seqbatch.stored"  # in the state, beside the attributes. No attribute has such a name.

Values = dict[str, Any]


class Pickled:
    """Pickles the attributes in `_ENCODED` as `_encode` gives them, and any others as they are.

    The others are plain already, or belong to a user's subclass. Such a subclass may have the usual
    `__getstate__` and `__setstate__`, which see the attributes themselves.
    """

    __slots__ = ()
    _ENCODED: ClassVar[tuple[str, ...]] = ()

    def _encode(self) -> Values:
        """Numbers, strings, arrays, containers of those, and the user's own objects."""
        return {}

    def _decode(self, values: Values) -> None:
        """Set the attributes in `_ENCODED`. The others have been set."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        recipe = super().__reduce_ex__(protocol)
        has_state = isinstance(recipe, tuple) and len(recipe) > 2 and recipe[2] is not None
        if not has_state or type(self).__setstate__ is not Pickled.__setstate__:
            return recipe
        attributes, slots = _split(recipe[2])
        state = {name: value for name, value in attributes.items() if name not in self._ENCODED}
        values = self._encode() if len(state) < len(attributes) else None
        state[_KEY] = {"format_version": FORMAT_VERSION, "values": values}
        return (*recipe[:2], (state, slots) if slots else state, *recipe[3:])

    def __setstate__(self, state: Any) -> None:
        attributes, slots = _split(state)
        stored = attributes.pop(_KEY, None)
        if stored is None:
            values = read_old_layout(type(self), attributes)
        elif stored["format_version"] <= FORMAT_VERSION:
            values = stored["values"]
        else:
            raise ValueError(
                f"This {type(self).__name__} was pickled in format {stored['format_version']}, and "
                f"this seqbatch reads up to format {FORMAT_VERSION}. Upgrade seqbatch."
            )
        vars(self).update(attributes)
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        if values is not None:
            with ignoring():  # the original has given its warnings
                self._decode(values)


def _split(state: Any) -> tuple[Values, Values]:
    """A copy of the attributes, and those in `__slots__`, which pickle keeps apart."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return dict(attributes or {}), slots
