"""In a replica: the script's globals under each version of `func`.

A replica goes from one version to another and back, while an update waits for the other replicas. Whatever its
history, it must end up with the globals that a replacement would have: the initializer's, under the version's own.
"""

from __future__ import annotations

import dataclasses
from enum import Enum
from typing import Any

from gpupool._serialize import classes, importer, own_run, script
from gpupool._serialize.bundles import Bundle
from gpupool._serialize.script import ATTRIBUTE, CLASS, GLOBAL, IMPORTED, Key
from gpupool._spawn.runtime import Runtime


@dataclasses.dataclass(eq=False)
class Version:
    ids: dict[Key, int]
    """The definition that it binds to each key."""
    held: set[int]
    """The definitions that it was sent with, some of which are only linked to."""
    assigns: frozenset[Key]
    """The globals that its code assigns. Each version starts them afresh."""
    pinned: set[Key]
    """The keys that an item may not replace."""
    set_aside: dict[Key, Any] | None = None
    """While another version is bound: the values that this one had."""
    added: dict[Key, Any] = dataclasses.field(default_factory=dict)
    """The same for the attributes that the replica gave its classes."""


def _is_callable(name: str, value: object) -> bool:
    """Such as what torch.compile returns. An enum's members and its `_tables_` are made with the class."""
    return callable(value) and name[-1] != "_" and not isinstance(value, Enum)


class Versions:
    def __init__(self, runtime: Runtime) -> None:
        """Make it once the initializer has run."""
        self._cache, self._owned = runtime.cache, frozenset(script.owned)
        self._first = self._bound = Version(runtime.body_definitions, self._cache.ids(), frozenset(), set())
        self._given = {key: version for key, version in importer.versions.items() if key not in self._first.ids}
        """The versions that came before the initializer did, as with `setup`, which may have worked on them."""
        self._initial: dict[Key, Any] = {}
        """What each key stood for before any version touched it."""

    def add(self, bundle: Bundle) -> Version:
        """A definition that is here already stays, since the replica may have worked on its value."""
        known, sent = self._cache.ids(), bundle.packed_definitions
        self._cache.add(definition for definition in sent if definition.id not in known)
        assigns = bundle.assigns.union(*(definition.assigns for definition in sent)) - self._owned
        given = {d.id for d in sent if d.key and self._is_given(d.key, d.version)}
        ids = {key: number for key, number in bundle.ids_by_key().items() if number not in given}
        pinned = {*self._first.ids, *bundle.ids_by_key(), *assigns, *self._owned}
        return Version(self._first.ids | ids, {definition.id for definition in sent}, assigns, pinned)

    def _is_given(self, key: Key, version: bytes) -> bool:
        return self._given.get(key) == version or own_run.keeps(key, version)

    def bind(self, new: Version) -> None:
        """If this raises, binding the previous version undoes it."""
        old, self._bound = self._bound, new
        if new is old:
            return
        keys = {key for key, _ in old.ids.items() ^ new.ids.items()} | old.assigns | new.assigns
        # Equal contents are no reason to keep a value: the replica may have changed its copy of the other.
        importer.invalidate(key for key in keys if key[0] in (GLOBAL, ATTRIBUTE, CLASS, IMPORTED))
        old.set_aside = {key: script.lookup(key) for key in keys if key[0] in (GLOBAL, ATTRIBUTE)}
        old.added = self._remove_added(old, keys)
        self._initial = old.set_aside | self._initial
        values, new.set_aside = new.set_aside, None
        if values is None:
            values = {key: self._initial[key] for key in old.set_aside if new.ids.get(key) == self._first.ids.get(key)}
        script.owned &= self._owned
        importer.pin(new.pinned)
        self._cache.bind(list(new.ids.values()))
        script.owned |= new.assigns
        added, new.added = new.added, {}
        for key, value in (values | added).items():
            script.assign(key, value)

    def _remove_added(self, old: Version, keys: set[Key]) -> dict[Key, Any]:
        """A class stays the same object, so a model that was cached on it would outlast its version."""
        added = {}
        for _, class_id, _ in {key for key in keys & old.ids.keys() if key[0] == CLASS} - self._first.ids.keys():
            cls = script.classes.get(class_id)
            if cls is not None and (CLASS, class_id, "") not in self._given:
                sent = importer.sent_attributes(class_id)
                for name, value in list(vars(cls).items()):
                    key = ATTRIBUTE, class_id, name
                    is_own = classes.is_data(cls, name, value) or (name not in sent and _is_callable(name, value))
                    if is_own and key not in importer.versions and key not in old.pinned:
                        added[key] = value
                        delattr(cls, name)
        return added

    def drop_others(self) -> None:
        """Free what only the versions that are not bound had."""
        for definition_id in self._cache.ids() - self._first.held - self._bound.held:
            self._cache.forget(definition_id, deleted=False)
