"""One piece of the script, pickled: a global, a class, a notebook cell's source or a shared object."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

from gpupool._wire.payload import Packed
from gpupool._wire.script import Key

_ids = itertools.count(1)


class Parcel(NamedTuple):
    """A unit as it travels."""

    id: int
    key: Key | None
    """None for a call's function, which is bound to no name."""
    version: bytes
    """Equal versions mean an unchanged value, whichever way each of them came."""
    packed: Packed
    assigns: frozenset[Key]
    inert: bool
    module: str | None


@dataclasses.dataclass(eq=False)
class Unit:
    key: Key | None
    version: bytes
    packed: Packed
    needs: frozenset[Key] = frozenset()
    optional: frozenset[Key] = frozenset()
    assigns: frozenset[Key] = frozenset()
    links: tuple[Unit, ...] = ()
    """Units that hold objects which this one shares."""
    inert: bool = False
    """Whether it is code or a constant, which loads without running any of the script."""
    module: str | None = None
    """The module that a global was imported from (see `imported`)."""
    adapt: Callable[[Collection[str] | None], Packed] | None = None
    """Gives the form to send to a receiver with these GPUs, where that matters."""
    id: int = dataclasses.field(default_factory=_ids.__next__)

    def parcel(self, receiver_gpus: Collection[str] | None = None) -> Parcel:
        packed = self.adapt(receiver_gpus) if self.adapt else self.packed
        return Parcel(self.id, self.key, self.version, packed, self.assigns, self.inert, self.module)


def with_links(units: Collection[Unit]) -> list[Unit]:
    """All that a receiver must hold to load `units`."""
    found = dict.fromkeys(units)
    todo = [link for unit in units for link in unit.links]
    while todo:
        unit = todo.pop()
        if unit not in found:
            found[unit] = None
            todo += unit.links
    return list(found)
