"""A pickled object with its large buffers and descriptors: where they are stored, and how they load."""

from __future__ import annotations

import enum
import io
import mmap
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpupool._finalizers import Finalizer
from gpupool._ipc import descriptors
from gpupool._ipc.descriptors import Descriptor
from gpupool._shm import copying, leases, segments

LARGE = 1 << 16
"""From this size on, a segment is quicker than the socket."""
_WORTH_A_VIEW = 1 << 18  # a smaller buffer is copied out, so that keeping it does not hold a segment
_ALIGNMENT = 64
_DESCRIPTOR_WEIGHT = 1 << 21


class Storage(enum.Enum):
    ONCE = enum.auto()
    """Loaded once, by one receiver, which works on the segment in place."""
    REPEATABLE = enum.auto()
    """Kept here, and copied anew for each send, so that a retry gets the original."""
    FROZEN = enum.auto()
    """Stored once for any number of receivers, which map it copy-on-write."""
    INLINE = enum.auto()
    """In the message itself, which then outlives its sender."""


_STORAGES = tuple(Storage)  # a member crosses as its index here, since an enum is slow to pickle


class Part(NamedTuple):
    """The pickle, or one of its buffers, before it has been copied anywhere."""

    size: int
    fill: Callable[[memoryview], object]

    @classmethod
    def of(cls, *chunks: bytes | bytearray | memoryview) -> Part:
        def fill(target: memoryview) -> None:
            start = 0
            for chunk in chunks:
                copying.copy(target[start : start + len(chunk)], chunk)
                start += len(chunk)

        return cls(sum(map(len, chunks)), fill)

    def to_bytes(self) -> bytearray:
        data = bytearray(self.size)
        self.fill(memoryview(data))
        return data


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _spans(sizes: Sequence[int]) -> list[leases.Span]:
    start, spans = segments.HEADER, []
    for size in sizes:
        spans.append((start, start + size))
        start += _padded(size)
    return spans


def _slices(view: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    return [view[start:end] for start, end in _spans(sizes)]


class _Loading(threading.local):
    fds: Sequence[Descriptor] = ()


_loading = _Loading()


def attached_descriptor(index: int) -> Descriptor:
    return _loading.fds[index]


class Payload:
    """The parts lie in `file`, if there is one, and otherwise in `inline`."""

    __slots__ = ("_unsent", "fds", "file", "inline", "keep", "sizes", "storage")

    def __init__(
        self,
        storage: Storage,
        sizes: Sequence[int],
        inline: Sequence[bytearray | memoryview],
        file: Descriptor | None,
        fds: Sequence[Descriptor],
    ) -> None:
        self.storage, self.sizes, self.inline, self.file, self.fds = storage, sizes, inline, file, fds
        self.keep: Sequence[object] = ()
        """Objects that must live until the receiver has loaded this, such as a Lock."""
        self._unsent: Finalizer | None = None
        """Frees the segment if this is dropped before it is sent. After that, the receiver does."""

    @classmethod
    def store(
        cls, parts: Sequence[Part], fds: Sequence[Descriptor], storage: Storage, *, leaving_now: bool = False
    ) -> Payload:
        sizes = [part.size for part in parts]
        total = sum(map(_padded, sizes))
        segment = None
        if total >= LARGE and storage is Storage.ONCE:
            segment = segments.lend(total, leaving_now=leaving_now)
        elif total >= LARGE and storage is Storage.FROZEN:
            segment = segments.dedicated(total)
        if segment is None:
            return cls(storage, sizes, [part.to_bytes() for part in parts], None, fds)
        payload = cls(storage, sizes, (), segment.file, fds)
        try:
            for part, target in zip(parts, _slices(segment.view, sizes), strict=True):
                part.fill(target)
        except BaseException:
            segments.discard(segment)  # not reused, as an interrupted copy may still be writing
            raise
        if storage is Storage.ONCE:
            payload._unsent = Finalizer(segment.view.__setitem__, segments.STATE, segments.FREE)
        return payload

    @property
    def weight(self) -> int:
        """Its bytes, with descriptors counted as heavy, since they are scarcer."""
        return sum(self.sizes) + _DESCRIPTOR_WEIGHT * len(self.fds)

    def __reduce__(self) -> tuple[Any, ...]:
        leaving = self
        if self.file is None and sum(self.sizes) >= LARGE and descriptors.frame.outgoing is not None:
            parts = [Part.of(data) for data in self.inline]
            leaving = Payload.store(parts, self.fds, Storage.ONCE, leaving_now=True)
        if leaving._unsent:
            leaving._unsent.cancel()
        if memoryview in map(type, leaving.inline):
            buffers = [pickle.PickleBuffer(d) if isinstance(d, memoryview) else d for d in leaving.inline]
            return _from_buffers, (leaving.storage, leaving.sizes, buffers, leaving.fds)
        return _arrive, (_STORAGES.index(leaving.storage), leaving.sizes, leaving.inline, leaving.file, leaving.fds)

    def detached(self, *, snapshot: bool = False) -> Payload:
        """The same data with no segment, for another machine. Its large parts pickle out of band, uncopied.

        A `snapshot` loads as views of wherever those parts arrive. Anything else loads as a private copy.
        """
        parts = self.inline if self.file is None else self._map(self.file)
        inline = [memoryview(part) if len(part) >= LARGE else bytearray(part) for part in parts]
        return Payload(Storage.FROZEN if snapshot else Storage.INLINE, self.sizes, inline, None, self.fds)

    def _map(self, file: Descriptor) -> Sequence[bytearray | memoryview]:
        if self.storage is not Storage.FROZEN:
            if self._unsent:  # it is loaded where it was made, and the lease frees the segment
                self._unsent.cancel()
            return leases.borrow(file, _spans(self.sizes), _WORTH_A_VIEW)
        size = segments.HEADER + sum(map(_padded, self.sizes))
        return _slices(segments.map_view(file.fileno(), size, mmap.MAP_PRIVATE), self.sizes)

    def _open(self) -> tuple[Any, Sequence[Any]]:
        if self.file is None:
            stream, *inline = self.inline
            in_place = self.storage is Storage.FROZEN
            return stream, [d if in_place and isinstance(d, memoryview) else bytearray(d) for d in inline]
        stream, *buffers = self._map(self.file)
        return stream, buffers


def _arrive(storage: int, *fields: Any) -> Payload:
    return Payload(_STORAGES[storage], *fields)


def _from_buffers(storage: Storage, sizes: Sequence[int], buffers: list[Any], fds: Sequence[Descriptor]) -> Payload:
    inline = [memoryview(data) if size >= LARGE else data for size, data in zip(sizes, buffers, strict=True)]
    return Payload(storage, sizes, inline, None, fds)


Packed = bytes | Payload
"""A small pickle with nothing attached is just its bytes."""


def weight(packed: Packed) -> int:
    return len(packed) if isinstance(packed, bytes) else packed.weight


def pack_record(record: object) -> Packed:
    """Pack something of gpupool's own, inline. It has none of what a `Packer` spends most of its time looking for."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    fds: list[Descriptor] = []

    def attach(descriptor: Descriptor) -> tuple[Any, ...]:
        fds.append(descriptor)
        return attached_descriptor, (len(fds) - 1,)

    pickler = pickle.Pickler(stream, 5, buffer_callback=buffers.append)
    pickler.dispatch_table = {Descriptor: attach}
    pickler.dump(record)
    if not (buffers or fds) and stream.tell() < LARGE:
        return stream.getvalue()
    parts = [bytearray(part) for part in (stream.getbuffer(), *(buffer.raw() for buffer in buffers))]
    return Payload(Storage.INLINE, list(map(len, parts)), parts, None, fds)


def unpack(packed: Packed) -> Any:
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    stream, buffers = packed._open()
    outer, _loading.fds = _loading.fds, packed.fds
    try:
        return pickle.loads(stream, buffers=buffers)
    finally:
        _loading.fds = outer


class LinkedUnpickler(pickle.Unpickler):
    """Loads a pickle that may refer to objects inside others, and whose own objects may be referred to."""

    def __init__(self, packed: Packed, follow: Callable[[Any], object]) -> None:
        stream, buffers = (packed, ()) if isinstance(packed, bytes) else packed._open()
        self._file = io.BytesIO(stream)
        self._fds = () if isinstance(packed, bytes) else packed.fds
        self._follow = follow
        super().__init__(self._file, buffers=buffers)

    def persistent_load(self, link: Any) -> object:
        return self._follow(link)

    def load(self) -> Any:
        outer, _loading.fds = _loading.fds, self._fds
        try:
            with self._file:
                return super().load()
        finally:
            _loading.fds, self._fds = outer, ()
