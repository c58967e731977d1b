"""What a pickler must know about multiprocessing's own objects, which they tell only through private names."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

reducers: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
"""A live view of what has been registered with its pickler. Without them, a Connection pickles as a bare number."""

_MAKER_HAS_ENDED = (
    "This holds a Lock, a Value or a Queue that the process which made it has freed, as it does when it ends. Make it "
    "in the parent, and pass it to the workers"
)


def is_proxy(cls: type) -> bool:
    """Whether it stands for a manager's object. Asking `BaseProxy` would import the managers in every process."""
    return hasattr(cls, "_callmethod")


def is_local_proxy(obj: Any) -> bool:
    """Whether its manager listens on a socket that other machines cannot reach."""
    return is_proxy(type(obj)) and not isinstance(obj._token.address, tuple)


def is_unlinked(lock: Any) -> bool:
    """Whether its semaphore has no name for another process to open, as under the fork context."""
    return lock._semlock.name is None


def reduce_lock(lock: Any) -> tuple[Any, ...]:
    """As the standard reduction, but it explains a semaphore that has gone."""
    reduction: tuple[Any, ...] = lock.__reduce_ex__(5)
    return (*reduction, _open_lock) if len(reduction) == 5 else reduction  # a subclass may have its own form


def _open_lock(lock: Any, state: object) -> None:
    try:
        lock.__setstate__(state)
    except FileNotFoundError as error:
        raise FileNotFoundError(error.errno, _MAKER_HAS_ENDED) from None
