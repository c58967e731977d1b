"""Values that cross *inline*: inside their batch's message, because a pickle each would cost more than the task.

They are the *atoms* (scalars and short strings), and small tuples, lists and dicts of atoms. Nothing in those can be
shared, changed or refused, so a shallow copy is as private as a pickle.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

SCALARS = frozenset({int, float, bool, type(None)})
ATOMS = SCALARS | {str}
CONTAINERS = frozenset({tuple, list, dict})
_SHORT_TEXT = 1024
_WIDE = 64


# Each of these gives the inline form of a value, or None. Testing each integer's size would slow every task, so
# whoever must limit memory marshals what has passed.


def _text(value: str) -> str | None:
    return value if len(value) < _SHORT_TEXT else None


def _atoms(values: Any) -> Any:
    if len(values) >= _WIDE:
        return None
    text = 0
    for atom in values:
        kind = type(atom)
        if kind is str:
            text += len(atom)
        elif kind is not int and kind not in SCALARS:
            return None
    return values if text < _SHORT_TEXT else None


def _list(value: list[Any]) -> Any:
    return _atoms(value[:_WIDE])


def _dict(value: dict[Any, Any]) -> Any:
    if len(value) >= _WIDE:
        return None
    copy = dict.copy(value)  # checked afterwards, as another thread may be changing the original
    text = 0
    for key, atom in copy.items():  # calling `_atoms` for the keys and the values would take half as long again
        if type(key) is str:
            text += len(key)
        elif type(key) not in SCALARS:
            return None
        if type(atom) is str:
            text += len(atom)
        elif type(atom) not in SCALARS:
            return None
    return copy if text < _SHORT_TEXT else None


def no_copy(value: object) -> None:
    return None


COPIERS: dict[type, Callable[[Any], Any]] = {str: _text, tuple: _atoms, list: _list, dict: _dict}


def copy_of(value: Any) -> Any:
    """The inline form of a value that is no scalar, or None if it has none."""
    return COPIERS.get(type(value), no_copy)(value)
