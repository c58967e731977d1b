"""`share`: an object stored once, for every worker to read."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Collection
from typing import Any, Generic, NoReturn, TypeVar, cast

from gpupool import _identity
from gpupool._devices import inventory
from gpupool._errors import SerializationError
from gpupool._ipc.descriptors import Descriptor
from gpupool._serialize import bundles, script
from gpupool._serialize.bundles import Bundle
from gpupool._serialize.definitions import Definition
from gpupool._serialize.exporter import Definitions, Exporter
from gpupool._serialize.packer import Packer
from gpupool._serialize.payload import Packed, Payload, pack_record, unpack
from gpupool._serialize.script import ATTRIBUTE, GLOBAL, MISSING, SHARED, Key
from gpupool._shm import loans

T = TypeVar("T")

ELSEWHERE: Collection[str] = set()
"""Stands for the GPUs of a receiver on another machine. Compare it with `is`."""

parent_is_elsewhere = False
"""True in a cluster's worker, where any handle may be part of a result."""


class _Locks(dict[int, Any]):
    """One for each process, since a fork may copy a lock that another thread holds."""

    def own(self) -> Any:
        return self.setdefault(os.getpid(), threading.Lock())


class _Stored:
    """The snapshot itself. It does not refer to its handle, so dropping the handle frees it at once."""

    def __init__(
        self,
        shared_id: str,
        bundle: Bundle,
        keys: frozenset[Key],
        gpus: frozenset[str],
        lender: Descriptor | None = None,
    ) -> None:
        self.shared_id, self.bundle, self.gpus = shared_id, bundle, gpus
        self.keys = keys
        """The parts of the script that its code names. A call that has the handle sends them as they then are."""
        self._on_host = _HostCopy(shared_id, bundle, lender)
        self.lender = lender or (loans.lend(self._on_host.packed) if gpus else None)
        """For a snapshot in GPU memory: the way to ask the process that made it for a copy in host memory."""

    def holds_share(self) -> bool:
        return any(sent.key and sent.key[0] == SHARED for sent in self.bundle.packed_definitions)

    def packed_for(self, receiver_gpus: Collection[str] | None) -> Packed:
        leaves = receiver_gpus is ELSEWHERE or parent_is_elsewhere
        reachable = self.gpus - inventory.hidden if receiver_gpus is None else self.gpus & set(receiver_gpus)
        stored = self
        if reachable != self.gpus:
            stored = self._on_host.stored()
        return stored._for_another_machine() if leaves else _wrap(stored)

    def _for_another_machine(self) -> Packed:
        bundle = self.bundle
        try:
            packed_definitions = [
                sent._replace(packed=unpack(sent.packed)._stored.packed_for(ELSEWHERE))
                if sent.key and sent.key[0] == SHARED
                else sent._replace(packed=_detach(sent.packed, snapshot=False))
                for sent in bundle.packed_definitions
            ]
            bundle = bundle._replace(
                packed=_detach(bundle.packed, snapshot=True), packed_definitions=packed_definitions
            )
        except _CannotLeave:  # raised where it is loaded, so that it fails only the tasks that need it
            return pickle.dumps(_CannotLeave())
        return _wrap(_Stored(self.shared_id, bundle, self.keys, self.gpus, self.lender))


def _open(bundle: Bundle, lender: Descriptor | None) -> Any:
    try:
        return bundle.open()
    except Exception as error:
        # Under WSL2 and in some containers a CUDA IPC handle can be made, and fails only when it is opened.
        if lender is None:
            raise
        try:
            copy: Bundle = unpack(loans.call(lender))
        except EOFError:
            raise error from None
    return copy.open()


class _HostCopy:
    """A GPU snapshot's copy in host memory, which is made only when some receiver needs it."""

    def __init__(self, shared_id: str, bundle: Bundle, lender: Descriptor | None) -> None:
        self._shared_id, self._bundle, self._lender = shared_id, bundle, lender
        self._stored: _Stored | None = None
        self._locks = _Locks()

    def stored(self) -> _Stored:
        with self._locks.own():
            if self._stored is None:
                obj = _open(self._bundle, self._lender)
                copy = _store_on_host(self._shared_id, obj)
                # A backend may lend every snapshot, whoever receives it.
                self._stored = _store(self._shared_id, obj, Packer()) if copy.gpus else copy
            return self._stored

    def packed(self) -> Packed:
        return pack_record(self.stored().bundle)


class _CannotLeave(Exception):
    def __reduce__(self) -> tuple[Any, ...]:
        return _refuse, ()


def _refuse() -> NoReturn:
    raise RuntimeError("share() was given a Lock, a Pipe, shared memory or the like, which cannot leave its machine")


def _detach(packed: Packed, *, snapshot: bool) -> Packed:
    if isinstance(packed, bytes):
        return packed
    if packed.fds or packed.keep:
        raise _CannotLeave
    return packed.detached(snapshot=snapshot)


def _store(shared_id: str, obj: object, packer: Packer) -> _Stored:
    exporter = Exporter(packer.serializer)
    pickled = bundles.Pickled(obj, {"shared": obj}, packer.serializer, exporter=exporter, packer=packer)
    definitions = pickled.definitions
    named = packer.needs.union(packer.optional, *(each.needs | each.optional for each in definitions.values()))
    if earlier := {key for key in definitions if _holds_earlier_share(key, definitions)}:
        exporter.skipped |= earlier
        definitions.clear()
        exporter.collect(definitions, packer.needs, packer.optional, packer.assigns)
    # The bundle claims to come from a descendant, so that its old classes and globals never replace newer ones.
    bundle = pickled.bundle(None)._replace(depth=1 << 30)
    keys = frozenset(key for key in named if key[0] != SHARED)
    return _Stored(shared_id, bundle, keys, frozenset(packer.lent_gpus))


def _holds_earlier_share(key: Key, definitions: Definitions) -> bool:
    """In ``latest = share(obj)``, where obj's code names `latest`, each snapshot would keep the one before it.

    A worker's globals do not go to its parent with the handle, so there a chain is only cut before its third link.
    """
    held = (script.shared.get(needed[1]) for needed in definitions[key].needs if needed[0] == SHARED)
    earlier = [handle._stored for handle in held if handle and key in handle._stored.keys]
    return key[0] in (GLOBAL, ATTRIBUTE) and any(not _identity.this.depth or each.holds_share() for each in earlier)


def _store_on_host(shared_id: str, obj: object) -> _Stored:
    return _store(shared_id, obj, Packer(kind="snapshot", receiver_gpus=()))


def _wrap(stored: _Stored) -> Packed:
    """A small pickle of the handle, with the snapshot's descriptors attached but its pages untouched."""
    return pack_record(_Arrival(stored))


class _Arrival:
    def __init__(self, stored: _Stored) -> None:
        self.stored = stored

    def __reduce__(self) -> tuple[Any, ...]:
        stored = self.stored
        return _adopt, (stored.shared_id, stored.bundle, stored.keys, stored.gpus, stored.lender)


def _adopt(shared_id: str, *fields: Any) -> Shared[Any]:
    return script.shared.get(shared_id) or Shared(_Stored(shared_id, *fields))


class Shared(Generic[T]):
    """A handle to what `share` stored. The memory is freed when the last handle goes."""

    __module__ = "gpupool"
    _gpupool_shared_id = ""

    def __init__(self, stored: _Stored) -> None:
        self._gpupool_shared_id = stored.shared_id
        self._stored = stored
        self._value: Any = MISSING
        self._locks = _Locks()
        self._definition = Definition(
            (SHARED, stored.shared_id, ""),
            stored.shared_id.encode(),
            b"",
            optional=stored.keys,
            assigns=stored.bundle.assigns,
            inert=True,
            adapt=stored.packed_for,
        )
        script.shared[stored.shared_id] = self

    def get(self) -> T:
        """Return the object, for reading. Its arrays are views of the one stored copy."""
        with self._locks.own():
            if self._value is MISSING:
                self._value = _open(self._stored.bundle, self._stored.lender)
        return cast(T, self._value)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A share() handle travels only through gpupool. To save it, pickle handle.get().")

    def __copy__(self) -> Shared[T]:
        return self

    def __deepcopy__(self, memo: object) -> Shared[T]:
        return self

    def __repr__(self) -> str:
        packed = self._stored.bundle.packed
        return f"<gpupool.Shared, {sum(packed.sizes) if isinstance(packed, Payload) else len(packed)} bytes>"


def share(obj: T) -> Shared[T]:
    """Store a snapshot of `obj` once. The handle travels at almost no cost, and `get` gives the object."""
    # CUDA IPC needs the producer alive, which a worker cannot promise.
    packer = Packer(kind="snapshot", receiver_gpus=() if _identity.this.depth else None)
    shared_id = os.urandom(12).hex()
    try:
        return Shared(_store(shared_id, obj, packer))
    except SerializationError:
        if not packer.lent_gpus:
            raise
    # The GPU may have no room for a second copy, or an allocator that cannot share.
    return Shared(_store_on_host(shared_id, obj))
