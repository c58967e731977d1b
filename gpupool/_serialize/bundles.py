"""Objects that carry their own part of the script, for receivers whose state the sender does not track."""

from __future__ import annotations

import os
import pickle
from collections.abc import Collection, Mapping
from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]
from typing import Any, Literal, NamedTuple

from gpupool import _identity
from gpupool._serialize import culprit, importer, script, search
from gpupool._serialize.definitions import PackedDefinition, with_links
from gpupool._serialize.exporter import Definitions, Exporter
from gpupool._serialize.packer import Packer, Reach
from gpupool._serialize.payload import Packed, Storage, unpack, weight
from gpupool._serialize.script import ATTRIBUTE, CLASS, GLOBAL, SKELETON, Key

_LARGEST_RESENT = 1 << 20  # a larger global that came from an ancestor is left out of messages


class Bundle(NamedTuple):
    packed: Packed
    packed_definitions: list[PackedDefinition]
    bound: list[int]
    """The ids of the definitions to bind. The others are only linked to."""
    assigns: frozenset[Key]
    depth: int
    """How far below the user's process the sender is."""

    def ids_by_key(self) -> dict[Key, int]:
        bound = set(self.bound)
        return {sent.key: sent.id for sent in self.packed_definitions if sent.key and sent.id in bound}

    def open(self, cache: importer.DefinitionCache | None = None, *, keep_data: bool = False) -> Any:
        """Load the object. Given a `cache`, its definitions stay there for later ones to refer to."""
        holder = cache or importer.DefinitionCache()
        from_ancestor = self.depth < _identity.this.depth
        holder.add(self.packed_definitions)
        try:
            holder.bind(self.bound, from_ancestor=from_ancestor, keep_data=keep_data)
            if from_ancestor:
                script.owned |= self.assigns
            return unpack(self.packed)
        finally:
            if cache is None:
                holder.clear()


def bundle(packed: Packed, definitions: Definitions, assigns: Collection[Key], gpus: Collection[str] | None) -> Bundle:
    packed_definitions = [definition.pack_for(gpus) for definition in with_links(definitions.values())]
    return Bundle(
        packed, packed_definitions, [d.id for d in definitions.values()], frozenset(assigns), _identity.this.depth
    )


class Pickled:
    """An object and what it needs of the script, pickled once for any number of children."""

    def __init__(
        self,
        obj: object,
        names: Mapping[str, object],
        serializer: str,
        *,
        exporter: Exporter | None = None,
        packer: Packer | None = None,
        renews_locks: bool = False,
    ) -> None:
        """`names` gives the parts of `obj` by the names that an error should call them.

        With `renews_locks`, as for a dataset, a thread lock arrives as a new one instead of being refused.
        """
        exporter = exporter or Exporter(serializer)
        packer = packer or exporter.packer()
        packer.renews_locks |= renews_locks
        try:
            if packer.keeps_identity:
                self.packed = search.draft(packer, obj).store(exporter.storage)
            else:
                self.packed = packer.pack(obj, exporter.storage)
        except Exception as error:
            raise culprit.explain(error, names, packer) from error
        finally:
            packer.close()
        self.needs, self.assigns = packer.needs, packer.assigns
        self.definitions: Definitions = {}
        exporter.collect(self.definitions, packer.needs, packer.optional, packer.assigns)
        self._serials = exporter.serials(self.definitions)
        """Or an unchanged global that is sent again would replace what a child has made of it."""

    def bundle(self, receiver_gpus: Collection[str] | None) -> Bundle:
        return bundle(self.packed, self.definitions, self.assigns, receiver_gpus)

    def all_assigns(self) -> set[Key]:
        """The globals that its code, or that of its definitions, assigns."""
        return self.assigns.union(*(definition.assigns for definition in self.definitions.values()))

    def definition_ids(self) -> set[int]:
        return {definition.id for definition in with_links(self.definitions.values())}

    def constants(self) -> list[object]:
        """What must outlive this, if a message is not to reset a constant that the child has since assigned."""
        return [serial for key, serial in self._serials.items() if self.definitions[key].inert]

    def kept(self) -> list[object]:
        """What must stay alive until the child has loaded this."""
        everything = [self.packed, *(definition.packed for definition in with_links(self.definitions.values()))]
        return [obj for packed in everything for obj in getattr(packed, "keep", ())]


def open_any(sent: Packed | Bundle) -> Any:
    return sent.open() if isinstance(sent, Bundle) else unpack(sent)


class ResultPacker:
    """Packs what a worker sends to its parent, leaving out the parts of the script that came from there."""

    def __init__(self, serializer: str, reach: Reach = Reach.CHANNEL) -> None:
        self.packer = Packer(serializer, upward=True, reach=reach)
        self._exporter = Exporter(serializer, reach, upward=True)

    def pack(self, obj: object, name: str = "result") -> Packed | Bundle:
        packer = self.packer
        try:
            packed = packer.pack(obj)
            if not packer.needs:
                return packed
            needs, packer.needs = packer.needs - importer.versions.keys(), set()
            if not needs:
                return packed
            definitions: Definitions = {}
            self._exporter.skipped = set(importer.versions)
            self._exporter.collect(definitions, needs)
        except Exception as error:
            packer.needs.clear()
            raise culprit.explain(error, {name: obj}, packer, (MaybeEncodingError,)) from error
        return bundle(packed, definitions, (), None)


_message_exporters: dict[str, Exporter] = {}
os.register_at_fork(after_in_child=_message_exporters.clear)


def _open_message(*fields: Any) -> Any:
    return Bundle(*fields).open(keep_data=True)  # the receiver is in the middle of work that uses its data


class _Message(NamedTuple):
    bundle: Bundle

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_message, tuple(self.bundle)


def dumps(obj: object, serializer: str, kind: Literal["copy", "link"] = "link", name: str = "message") -> bytes:
    """Pickle for a queue or a pipe, where any relative may be the receiver. `pickle.loads` reads it."""
    in_worker = _identity.this.depth > 0
    packer = Packer(serializer, kind, upward=in_worker, reach=Reach.QUEUE)
    try:
        packed = packer.pack(obj, Storage.INLINE)
    except Exception as error:
        raise culprit.explain(error, {name: obj}, packer) from error
    finally:
        packer.close()
    if isinstance(packed, bytes) and not packer.needs:
        return packed
    if serializer not in _message_exporters:
        _message_exporters[serializer] = Exporter(serializer, Reach.QUEUE, upward=in_worker)
    # A Lock cannot go through a queue, and the receiver may well have it already: so no global is required.
    definitions: Definitions = {}
    _message_exporters[serializer].collect(definitions, (), packer.needs | packer.optional)
    for key in packer.needs - definitions.keys():
        if key[0] in (SKELETON, CLASS) and key not in importer.versions:
            _message_exporters[serializer].collect({}, [key])  # raises the reason
    for key, definition in list(definitions.items()):
        if key[0] in (GLOBAL, ATTRIBUTE) and key in importer.versions and weight(definition.packed) > _LARGEST_RESENT:
            del definitions[key]
            _message_exporters[serializer].skipped.add(key)
    return pickle.dumps(_Message(bundle(packed, definitions, packer.assigns, None)), 5)
