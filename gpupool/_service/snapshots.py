"""In the owner: pickling the initializer, and each version of `func`.

One exporter does them all, so that globals which share objects still do in a replica. A global of the initializer's
keeps its definition until it changes, and with it whatever the replica has done to it. Any other gets a new one in each
snapshot, since what the old `func` did to it, such as filling a cache, may not suit the new. A random generator is
the exception: a new copy would repeat its numbers.
"""

from __future__ import annotations

import numbers
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpupool._errors import warn_once
from gpupool._serialize import culprit, digests, script
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.definitions import Definition, with_links
from gpupool._serialize.exporter import Exporter
from gpupool._serialize.fingerprints import fingerprint
from gpupool._serialize.script import ATTRIBUTE, GLOBAL, IMPORTED, MISSING, Key
from gpupool._service import module_data
from gpupool._spawn.generators import generator_types

_REPLACED = (
    "update has replaced {!r}, which the initializer uses. That does not run again, so if it changed the object, "
    "as eval() and to(device) do, its work is lost: do it in func instead."
)
_NOT_SENT = (
    "{!r} has changed, but update does not send it, since that global is assigned by the initializer or collate, or "
    "by code of a class that they use. Pass it to Service and to update as func, or as func's argument."
)
_CACHED = (
    "update has replaced {!r}, but {}() keeps what it has cached, since the initializer or collate calls it "
    "too. Call it only in func, or pass it the value as an argument."
)
_IN_MODULE = (
    "{!r} has changed, but update does not send it, since func reaches it through its module. "
    "Pass the model itself to Service and to update, or give it to func as an argument, with functools.partial."
)


def _name_of(obj: object) -> str | None:
    """A replica draws from its own generator, and maps the same file as the owner, so neither goes stale."""
    return "own" if issubclass(type(obj), generator_types()) or type(obj).__name__ == "memmap" else None


def _digest(value: object) -> bytes | None:
    """None if there is no value that can be pickled."""
    return None if value is MISSING else digests.sample_digest(value, _name_of)


def _is_constant(value: object) -> bool:
    """Not a module, which an initializer may mean to import only once it has set the environment."""
    return fingerprint(value) is not None and not (callable(value) or isinstance(value, types.ModuleType))


def _is_number(value: object) -> bool:
    return issubclass(type(value), numbers.Number) and type(value) is not bool


class Snapshots:
    def __init__(self, body: object, names: Mapping[str, object], serializer: str) -> None:
        """`body` holds the initializer, and `names` gives its parts by the names that an error should call them."""
        self._exporter = Exporter(serializer)
        self.body = Pickled(body, names, serializer, exporter=self._exporter)
        # Code that assigns a global may never run, so a constant starts as it is here.
        values = {key: script.lookup(key) for key in self.body.all_assigns()}
        constants = [key for key, value in values.items() if _is_constant(value)]
        self._exporter.collect(self.body.definitions, (), constants)
        self._lasting = set(with_links(self.body.definitions.values()))
        self._generators: dict[Key, Definition] = {}
        self._used: set[Key] = set()
        """The data that the initializer uses, until a change to it has been reported."""
        self._digests: dict[Key, bytes | None] = {}
        """The same for data that it assigns too. No update sends that, so only a digest can show a change."""
        self._cached_by: dict[Key, str] = {}
        """The globals that cached functions of `body` read, each with the name of one such function."""
        self._in_modules: dict[str, bytes | None] = {}
        """The first digest of what `func` reads in the user's modules, or None once a change has been reported."""
        self._ids: dict[str, int] = {}
        """Which object each of those was. Sending another does not rebind the module's name."""

    def watch(self, initializer: object, initargs: Sequence[object]) -> None:
        """The initializer does not run again, so an update either undoes its work on a global or cannot reach it."""
        exporter, assigns = self._exporter, self.body.all_assigns()
        needed = {} if initializer is None else exporter.needed_by(exporter.function(initializer), frozenset())
        used = {key for key, d in needed.items() if key[0] in (GLOBAL, ATTRIBUTE, IMPORTED) and not d.inert}
        given = {id(argument) for argument in initargs if fingerprint(argument) is None}
        self._used = used - assigns
        for key in assigns:
            value = script.lookup(key)
            if key in used or id(value) in given or _is_number(value):  # such as a rate that decays
                self._digests[key] = _digest(value)
        for key in self.body.definitions:
            if hasattr(type(function := script.lookup(key)), "cache_info"):
                read = exporter.needed_by(exporter.function(function), frozenset())
                self._cached_by |= dict.fromkeys(read.keys() - assigns - {key}, key[2])

    def take(self, func: Callable[[Any], Any]) -> tuple[Pickled, set[Key]]:
        """Also return the globals on which it would undo the initializer's work."""
        exporter, first = self._exporter, self.body.definitions
        exporter.skipped |= self.body.all_assigns()  # they are each replica's own
        try:
            pickled = Pickled(func, {culprit.name_of(func): func}, exporter.serializer, exporter=exporter)
            kinds, sent = generator_types(), pickled.definitions
            self._generators |= {key: sent[key] for key in sent if issubclass(type(script.lookup(key)), kinds)}
            watched = (self._used | self._cached_by.keys()) & first.keys()
            return pickled, {key for key in watched if exporter.has_replaced(key, first[key])}
        finally:
            exporter.forget_others(self._lasting.union(self._generators.values()))

    def check_modules(self, func: Callable[[Any], Any], pickled: Pickled) -> None:
        """Warn of a change to what it reads in the user's modules, since the first `func` that read that."""
        sent = {id(value): value for value in map(script.lookup, pickled.definitions)}
        for name, value in module_data.read_by([func, *sent.values()]).items():
            is_rebound = self._ids.setdefault(name, id(value)) != id(value)
            if self._in_modules.get(name, b"") is None:
                continue
            if id(value) in sent and fingerprint(value) is None:  # an equal constant is no sign that it is sent
                is_stale = is_rebound
            else:
                digest = _digest(value)
                is_stale = self._in_modules.setdefault(name, digest) != digest
            if is_stale:
                self._in_modules[name] = None
                warn_once(_IN_MODULE.format(name))

    def warn(self, replaced: set[Key]) -> None:
        """Call it after an update, with what `take` returned."""
        used, self._used = self._used, self._used - replaced
        for key in replaced:
            name, function = key[2].partition(" ")[0], self._cached_by.pop(key, None)
            if key in used or function:
                warn_once(_CACHED.format(name, function) if function else _REPLACED.format(name))
        for key, digest in self._digests.copy().items():
            if _digest(script.lookup(key)) not in (digest, None):
                self._digests.pop(key, None)
                warn_once(_NOT_SENT.format(key[2]))
