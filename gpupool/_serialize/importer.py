"""The receiver's view of the script: loading definitions, and binding them into its lasting namespaces.

What an ancestor sends replaces older versions, except for names that this worker owns. What comes from any
other process only fills gaps, so a result can never alter the parent's script.
"""

from __future__ import annotations

import functools
import linecache
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from gpupool import _identity
from gpupool._serialize import binding, classes, notices, originals, own_run, script
from gpupool._serialize.definitions import DELETED, DIGEST_BYTES, PackedDefinition
from gpupool._serialize.payload import LinkedUnpickler
from gpupool._serialize.script import ATTRIBUTE, CLASS, GLOBAL, IMPORTED, MISSING, SHARED, SKELETON, SOURCE, Key
from gpupool._serialize.weak import WeakValues

versions: dict[Key, bytes] = {}
"""The version that an ancestor last bound to each key."""
_pinned: set[Key] | None = None
_digests: dict[Key, bytes] = {}
"""Since `pin` was first called: the digest of each value that came from a process other than an ancestor."""

_class_attributes: dict[str, frozenset[str]] = {}
_class_watches: dict[str, object] = {}
_freed_classes: dict[str, object] = {}


class _Entry:
    def __init__(self, sent: PackedDefinition) -> None:
        self.key, self.version, self.assigns = sent.key, sent.version, sent.assigns
        self.packed, self.inert, self.is_shared = sent.packed, sent.inert, sent.is_shared
        self.value: Any = MISSING
        self.held: type | None = None
        """Keeps a class that this process has already from being freed before the entry is bound."""
        self.set_aside: Any = None
        """For a module's object: its contents as they were when another version took their place."""
        self.unpickler: LinkedUnpickler | None = None


_in_place: WeakValues[_Entry] = WeakValues()
"""For each module's object, the entry whose contents it has now."""


def pin(keys: set[Key]) -> None:
    """From now on no message replaces these keys, and any other global follows the latest message, from any sender.

    That suits a service's replica, whose own data is all among `keys`. The rest is there only for its items' methods.
    """
    global _pinned
    _pinned = keys


def invalidate(keys: Iterable[Key]) -> None:
    """Have the next definition of each key bound, even if it equals the last."""
    for key in keys:
        _digests.pop(key, None)
        if key in versions:
            versions[key] = b""


def sent_attributes(class_id: str) -> frozenset[str]:
    return _class_attributes.get(class_id, frozenset())


def _forget_class(class_id: str) -> None:
    """Drop what is known of a class that has been freed, so that it is bound afresh if it is sent again."""
    if script.classes.get(class_id) is None and _class_watches.pop(class_id, None):
        for name in _class_attributes.pop(class_id, ()):
            versions.pop((ATTRIBUTE, class_id, name), None)
            _digests.pop((ATTRIBUTE, class_id, name), None)
        for kind in SKELETON, CLASS:
            versions.pop((kind, class_id, ""), None)


class DefinitionCache:
    """The definitions that one sender has delivered, each loaded at most once."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._memos: dict[int, Any] = {}

    def add(self, packed_definitions: Iterable[PackedDefinition]) -> None:
        self._entries.update((sent.id, _Entry(sent)) for sent in packed_definitions)

    def ids(self) -> set[int]:
        return set(self._entries)

    def forget(self, definition_id: int, deleted: bool) -> None:
        """Drop a definition. If the sender has `deleted` its global, unbind ours too."""
        entry = self._entries.pop(definition_id, None)
        if entry and entry.key and versions.get(entry.key) == entry.version and entry.key not in script.owned:
            if entry.key[0] == SHARED:
                del versions[entry.key]
            elif deleted and entry.key[0] == GLOBAL:
                del versions[entry.key]
                script.namespace(entry.key[1]).pop(entry.key[2], None)

    def clear(self) -> None:
        self._entries.clear()

    def value(self, definition_id: int) -> Any:
        entry = self._entries[definition_id]
        if entry.value is MISSING:
            unpickler = LinkedUnpickler(entry.packed, self._follow)
            entry.value = unpickler.load()
            entry.unpickler = unpickler if entry.key else None
            entry.packed = b""
            if entry.key is None:
                script.owned |= entry.assigns
        return entry.value

    def _follow(self, link: tuple[int, int]) -> object:
        definition_id, number = link
        if definition_id not in self._memos:
            self.value(definition_id)
            unpickler = self._entries[definition_id].unpickler
            assert unpickler is not None
            self._memos[definition_id] = unpickler.memo.copy()
        return self._memos[definition_id][number]

    def bind(self, definition_ids: Sequence[int], *, from_ancestor: bool = True, keep_data: bool = False) -> None:
        """Make these definitions what their keys stand for here. With `keep_data`, only code and constants replace."""
        with binding.lock:
            entries = {definition_id: self._entries[definition_id] for definition_id in definition_ids}
            for entry in entries.values():
                if entry.key and entry.key[0] == SKELETON and entry.value is MISSING:
                    entry.held = script.classes.get(entry.key[1])
                    _forget_class(entry.key[1])
            while _freed_classes:
                _forget_class(_freed_classes.popitem()[0])
            pending = {e.key: i for i, e in entries.items() if e.key and _is_news(e, e.key, from_ancestor, keep_data)}
            if pending:
                work = _Binding(self, pending, from_ancestor)
                outer, binding.bind_now = binding.bind_now, work.need
                try:
                    work.run()
                finally:
                    binding.bind_now = outer
                    self._memos.clear()
            if from_ancestor:
                for entry in entries.values():
                    script.owned |= entry.assigns


def _is_news(entry: _Entry, key: Key, from_ancestor: bool, keep_data: bool) -> bool:
    if own_run.keeps(key, entry.version):
        return False
    if key[0] in (SKELETON, SHARED):
        return entry.value is MISSING
    if keep_data and _pinned is not None:
        if key in _pinned:
            return False
        if key[0] in (GLOBAL, ATTRIBUTE) and entry.version != DELETED:
            is_own = key in script.owned and script.lookup(key) is not MISSING
            return not is_own and not _digests.get(key, versions.get(key, b"")).startswith(entry.version[:DIGEST_BYTES])
    if entry.version == DELETED:
        return from_ancestor and not keep_data and key in versions and key not in script.owned
    if not from_ancestor:
        return script.lookup((CLASS, key[1], "") if key[0] == ATTRIBUTE else key) is MISSING
    if keep_data and key[0] in (GLOBAL, ATTRIBUTE, IMPORTED) and not entry.inert:
        return script.lookup(key) is MISSING
    version = versions.get(key)
    if version == entry.version:
        return False
    if key in script.owned and version and version[:DIGEST_BYTES] != entry.version[:DIGEST_BYTES] and not keep_data:
        notices.warn(
            f"the global {key[2]!r} has changed here, but workers keep their own, because code that they were "
            f"sent assigns it through `global {key[2]}`. Pass the value as an argument instead."
        )
    return key not in script.owned


class _Binding:
    """Binds a set of definitions, each as soon as another turns out to need it."""

    def __init__(self, cache: DefinitionCache, pending: dict[Key, int], from_ancestor: bool) -> None:
        self._cache, self._pending, self._from_ancestor = cache, pending, from_ancestor
        self._making_skeletons = True

    def run(self) -> None:
        for key in [key for key in self._pending if key[0] == SKELETON]:
            self.need(key)
        self._making_skeletons = False
        # Loading an instance may run script code, so the code and the constants go first.
        entries = self._cache._entries
        for key, _ in sorted(self._pending.items(), key=lambda pair: (not entries[pair[1]].inert, pair[1])):
            self.need(key)

    def need(self, key: Key) -> None:
        if key[0] == CLASS and self._making_skeletons:
            key = SKELETON, key[1], ""
        definition_id = self._pending.pop(key, None)
        if definition_id is None:
            return
        kind, where, name = key
        entry = self._cache._entries[definition_id]
        if entry.version == DELETED:
            script.namespace(where).pop(name, None)
            versions.pop(key, None)
            return
        if kind == SKELETON:
            entry.value = self._make_class(where, definition_id) if entry.held is None else entry.held
        elif kind == CLASS:
            state, previous = self._cache.value(definition_id), _class_attributes.get(where, frozenset())
            cls = script.classes[where]
            _class_attributes[where] = classes.apply_state(cls, state, previous)
            if self._from_ancestor and cls.__module__ == script.MAIN and cls.__qualname__ == cls.__name__:
                script.namespace(script.MAIN).setdefault(cls.__name__, cls)  # where the standard pickler looks
            for attribute in state[-1]:
                self.need((ATTRIBUTE, where, attribute))
        elif kind == ATTRIBUTE:
            setattr(script.classes[where], name, self._cache.value(definition_id))
        elif kind == GLOBAL:
            script.namespace(where)[name] = self._cache.value(definition_id)
        elif kind == IMPORTED:
            self._receive(key, entry, self._cache.value(definition_id)[1])
        elif kind == SOURCE:
            linecache.cache[where] = self._cache.value(definition_id)
        else:
            self._cache.value(definition_id)
        if self._from_ancestor:
            versions[key] = entry.version
            _digests.pop(key, None)
        elif _pinned is not None and kind in (GLOBAL, ATTRIBUTE):
            _digests[key] = entry.version[:DIGEST_BYTES]

    def _make_class(self, class_id: str, definition_id: int) -> type:
        cls, _class_attributes[class_id] = classes.make_skeleton(class_id, *self._cache.value(definition_id))
        _class_watches[class_id] = weakref.ref(cls, functools.partial(_freed_classes.__setitem__, class_id))
        return cls

    def _receive(self, key: Key, entry: _Entry, contents: Any) -> None:
        previous = _in_place.get(key)
        if previous is not None and previous is not entry and contents is not None:
            previous.set_aside = originals.set_aside(key)
        if entry.set_aside is not None:
            originals.restore(key, *entry.set_aside)
            entry.set_aside = None
        else:
            may_replace = self._from_ancestor or _identity.this.depth > 0
            originals.receive(key, contents, is_shared=entry.is_shared, may_replace=may_replace)
        _in_place[key] = entry
