"""In the owner: pickling the initializer, and each version of `func`.

One exporter does them all, so that globals which share objects still do in a replica. A global of the initializer's
keeps its definition until it changes, and with it whatever the replica has done to it. Any other gets a new one in each
snapshot, since what the old `func` did to it, such as filling a cache, may not suit the new.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpupool._errors import warn_once
from gpupool._serialize import culprit, script
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.definitions import with_links
from gpupool._serialize.exporter import Exporter
from gpupool._serialize.fingerprints import fingerprint
from gpupool._serialize.script import ATTRIBUTE, GLOBAL, IMPORTED, Key

_REPLACED = (
    "update has replaced {!r}, which the initializer uses. That does not run again, so if it changed the object, "
    "as eval() and to(device) do, its work is lost: do it in func instead."
)
_NOT_SENT = (
    "{!r} has changed, but update does not send it, since the initializer assigns that global. "
    "Pass the model itself to Service and to update, or prepare it in func."
)


class Snapshots:
    def __init__(self, body: object, names: Mapping[str, object], serializer: str) -> None:
        """`body` holds the initializer, and `names` gives its parts by the names that an error should call them."""
        self._exporter = Exporter(serializer)
        self.body = Pickled(body, names, serializer, exporter=self._exporter)
        self._lasting = set(with_links(self.body.definitions.values()))
        self._used: set[Key] = set()
        """The data that the initializer uses, until a change to it has been reported."""
        self._digests: dict[Key, bytes | None] = {}
        """The same for data that it assigns too. That is never sent, so only a digest can show a change."""

    def watch(self, initializer: object, initargs: Sequence[object]) -> None:
        """The initializer does not run again, so an update either undoes its work on a global or cannot reach it."""
        exporter, assigns = self._exporter, self.body.all_assigns()
        needed = exporter.needed_by(exporter.function(initializer), frozenset())
        used = {key for key, d in needed.items() if key[0] in (GLOBAL, ATTRIBUTE, IMPORTED) and not d.inert}
        given = {id(argument) for argument in initargs if fingerprint(argument) is None}
        self._used = used - assigns
        self._digests = {key: exporter.digest(key) for key in assigns if key in used or id(script.lookup(key)) in given}

    def take(self, func: Callable[[Any], Any]) -> tuple[Pickled, set[Key]]:
        """Also return the globals on which it would undo the initializer's work."""
        exporter, first = self._exporter, self.body.definitions
        exporter.skipped |= self.body.all_assigns()  # they are each replica's own
        try:
            pickled = Pickled(func, {culprit.name_of(func): func}, exporter.serializer, exporter=exporter)
            return pickled, {key for key in self._used if key in first and exporter.has_replaced(key, first[key])}
        finally:
            exporter.forget_others(self._lasting)

    def warn(self, replaced: set[Key]) -> None:
        """Call it after an update, with what `take` returned."""
        self._used = self._used - replaced
        for key in replaced:
            warn_once(_REPLACED.format(key[2].partition(" ")[0]))
        for key, digest in self._digests.copy().items():
            if self._exporter.digest(key) not in (digest, None):
                self._digests.pop(key, None)
                warn_once(_NOT_SENT.format(key[2]))
