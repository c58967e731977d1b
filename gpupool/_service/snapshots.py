"""In the owner: pickling the initializer, and each version of `func`.

One exporter does them all, as for a pool. So globals that share objects still do in a replica, and one that has not
changed keeps its definition, and with it whatever the replica has done to it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gpupool._errors import warn_once
from gpupool._serialize import culprit
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.exporter import Exporter
from gpupool._serialize.script import ATTRIBUTE, GLOBAL, IMPORTED, Key


class Snapshots:
    def __init__(self, body: object, names: Mapping[str, object], initializer: object, serializer: str) -> None:
        """`body` holds the initializer, and `names` gives its parts by the names that an error should call them."""
        exporter = self._exporter = Exporter(serializer)
        self.body = Pickled(body, names, serializer, exporter=exporter)
        used = {} if initializer is None else exporter.needed_by(exporter.function(initializer), frozenset())
        self._watched = {key: d for key, d in used.items() if key[0] in (GLOBAL, ATTRIBUTE, IMPORTED) and not d.inert}
        """The data that the initializer uses, until a change to it has been reported."""
        exporter.skipped |= self.body.all_assigns()  # they are each replica's own

    def take(self, func: Callable[[Any], Any]) -> Pickled:
        return Pickled(func, {culprit.name_of(func): func}, self._exporter.serializer, exporter=self._exporter)

    def warn_of_changes(self) -> None:
        """The initializer does not run again, so an update either undoes its work on a global or cannot reach it."""
        for key, definition in list(self._watched.items()):
            if self._exporter.has_changed(key, definition):
                self._watched.pop(key, None)
                warn_once(f"{self._describe(key)} Pass the model itself to Service and update, or prepare it in func.")

    def _describe(self, key: Key) -> str:
        name = key[2].partition(" ")[0]
        if key in self._exporter.skipped:
            return f"{name!r} has changed, but update does not send it, since the initializer assigns that global."
        return (
            f"update has replaced {name!r}, which the initializer uses. The initializer does not run again, "
            "so anything that it did to it, such as eval() or to(device), is lost."
        )
