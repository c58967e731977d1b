"""What every worker needs a copy of goes into Ray's object store once, and from there to each node once."""

from __future__ import annotations

import weakref
from typing import Any

import ray

from gpupool._engine.cluster.transit import portable
from gpupool._wire.bundles import Sealed
from gpupool._wire.payload import LARGE, weight
from gpupool._wire.shared import ELSEWHERE
from gpupool._wire.units import Unit


class Store:
    """Each entry lasts for as long as what it was made from, and then until `sweep`."""

    def __init__(self) -> None:
        self._entries: dict[weakref.ref[Any], Any] = {}
        self._spent: list[weakref.ref[Any]] = []  # the source may die on any thread, but Ray's reference must not

    def parcel(self, unit: Unit) -> Any:
        """The unit's parcel or, if that is large, a reference to it."""
        if (key := weakref.ref(unit, self._spent.append)) not in self._entries:
            parcel = portable(unit.parcel(ELSEWHERE))
            self._entries[key] = ray.put(parcel) if weight(parcel.packed) >= LARGE else parcel
        return self._entries[key]

    def bundle(self, sealed: Sealed) -> Any:
        if (key := weakref.ref(sealed, self._spent.append)) not in self._entries:
            self._entries[key] = ray.put(portable(sealed.bundle(ELSEWHERE)))
        return self._entries[key]

    def sweep(self) -> None:
        while self._spent:
            self._entries.pop(self._spent.pop(), None)

    def clear(self) -> None:
        self._entries.clear()
