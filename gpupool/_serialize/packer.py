"""The pickler: decides how each object crosses, and notes which parts of the script it refers to."""

from __future__ import annotations

import copyreg
import enum
import functools
import hashlib
import importlib
import multiprocessing.context
import pickle
import sys
import types
from collections.abc import Callable, Collection
from multiprocessing.synchronize import SemLock
from typing import Any, Literal

from gpupool import _registry
from gpupool._compat import notebook, primitives, progress_bars
from gpupool._devices import inventory
from gpupool._finalizers import entry_ref
from gpupool._ipc import descriptors
from gpupool._ipc.descriptors import Descriptor
from gpupool._serialize import (
    binding,
    c_types,
    classes,
    databases,
    files,
    functions,
    module_names,
    owners,
    reducers,
    script,
)
from gpupool._serialize.payload import LARGE, Packed, Part, Payload, Storage, attached_descriptor
from gpupool._serialize.script import CLASS, GLOBAL, SHARED, SKELETON, Key
from gpupool._serialize.weak import WeakKeys
from gpupool._shm import copying, loans
from gpupool._shm.mapped import SharedMappings

_IN_BAND, _SMALL = 1 << 12, 1 << 13
_CACHE_WRAPPER = type(functools.cache(len))
_FORK_CONTEXT_LOCK = (
    "it was made by multiprocessing's fork context, so it cannot reach another kind of process. Make it "
    "with gpupool.Lock(), gpupool.Queue() and so on, or call gpupool.install() before it is made"
)


_LOCAL_MODULES = {f"multiprocessing.{name}" for name in ("synchronize", "heap", "shared_memory")}
_CANNOT_LEAVE = "it cannot leave this machine, and the workers are on a cluster. Return results from the task instead"


class Reach(enum.Enum):
    """How far a pickle goes, which decides what may be in it."""

    CHANNEL = enum.auto()
    """To a process on this machine, with its descriptors."""
    QUEUE = enum.auto()
    """To a process on this machine, as bare bytes."""
    CLUSTER = enum.auto()


class Draft:
    """A finished pickle whose buffers are still the object's own memory."""

    def __init__(self, packer: Packer) -> None:
        self.stream = [c.raw() if isinstance(c, pickle.PickleBuffer) else c for c in packer._chunks]
        self.buffers, self.fds, self.keep = packer._buffers, packer._fds, packer._keep
        self.is_plain = packer._plain
        """Whether it has only built-in values and containers."""

    @property
    def size(self) -> int:
        """The bytes of the pickle, without its buffers."""
        return sum(map(len, self.stream))

    def digest(self) -> bytes:
        self.buffers = [b.to_bytes() if isinstance(b, Part) else b for b in self.buffers]
        digest = hashlib.sha256(repr([descriptors.file_identity(fd.fileno()) for fd in self.fds]).encode())
        for data in *self.stream, *self.buffers:
            digest.update(data)
        return digest.digest()

    def store(self, storage: Storage) -> Packed:
        if not (self.buffers or self.fds or self.keep) and self.size < LARGE:
            return b"".join(self.stream)
        parts = [Part.of(*self.stream), *(b if isinstance(b, Part) else Part.of(b) for b in self.buffers)]
        payload = Payload.store(parts, self.fds, storage)
        payload.keep = self.keep
        return payload


class _Attached:
    def __init__(self, index: int) -> None:
        self.index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return attached_descriptor, (self.index,)


class Packer:
    """Pickles one object after another, on one thread at a time.

    It is the `Transfer` that backends see, and the "spawning popen" that multiprocessing's primitives ask
    to carry their descriptors.
    """

    DupFd = _Attached

    def __init__(
        self,
        serializer: str = "cloudpickle",
        kind: Literal["copy", "link", "snapshot"] = "copy",
        *,
        upward: bool = False,
        inherited: bool = False,
        reach: Reach = Reach.CHANNEL,
        receiver_gpus: Collection[str] | None = None,
        links: dict[int, object] | None = None,
        renews_locks: bool = False,
    ) -> None:
        """`inherited` is for what a fork would have inherited. With `renews_locks`, thread locks arrive as new ones."""
        self.keeps_identity, self.renews_locks = inherited, renews_locks
        self.references: dict[int, owners.Reference] = {}
        """By id: the objects that arrive as the receiver's own (see `search`, which also uses the next four)."""
        self.inside: owners.ModuleObject | None = None
        """The module's object whose contents are being pickled."""
        self.aliased: WeakKeys[bool] = WeakKeys()
        self.extents: dict[int, tuple[object, list[tuple[int, int]]]] | None = None
        """Only during a search: by id, each owner of array memory, and the ranges of it that arrays use."""
        self.viewed: set[int] = set()
        self.serializer, self.kind = serializer, kind
        self.inherited = inherited and reach is Reach.CHANNEL and not upward
        self.upward = upward
        """Whether the receiver may be this process's parent, whose script is not ours to change."""
        self.root: object = None
        """A function that must go by value even though it has a name, because this is its definition."""
        self.needs: set[Key] = set()
        self.optional: set[Key] = set()
        self.assigns: set[Key] = set()
        self.lent_gpus: set[str] = set()
        self.memo: dict[Any, Any] = {}
        self.reach, self._receiver_gpus = reach, receiver_gpus
        self._carries_descriptors = reach is not Reach.QUEUE
        self._chunks: list[Any] = []
        self._buffers: list[Any] = []
        self._fds: list[Descriptor] = []
        self._keep: list[object] = []
        self._deferred: dict[int, Part | Callable[[], bytes]] = {}
        self._plain = True
        self._outer_popen: Any = None
        self._links = links
        self._pickler: Any = None
        self._failed: Any = None
        self._ordinary: dict[int, object] = {}
        """By id, the classes whose instances have turned out to need nothing from us."""

    def _new_pickler(self) -> Any:
        links = self._links
        return self._make_pickler((lambda obj: links.get(id(obj))) if links else None)

    def _make_pickler(self, persistent_id: Callable[[object], object] | None) -> Any:
        append = self._chunks.append
        # dill's pickler, which is in Python, writes views of a buffer that it then lets go.
        sink = types.SimpleNamespace(write=(lambda data: append(bytes(data))) if self.serializer == "dill" else append)
        cls = _pickler_class(self.serializer, persistent_id is not None)
        pickler = cls(sink, 5, buffer_callback=self._take_buffer)
        pickler.reducer_override, pickler.stand_in = self._reduce, persistent_id
        return pickler

    def close(self) -> None:
        """Break the cycle with the pickler, so that what it has seen is freed at once."""
        self._pickler = self._failed = self.root = None
        self._ordinary.clear()

    def leaves_to_pickle(self, cls: type) -> bool:
        """Whether an instance of `cls` has been seen, and was left to the standard pickler."""
        return id(cls) in self._ordinary and cls not in primitives.reducers and self.serializer != "dill"

    def forget(self) -> None:
        """Drop what earlier drafts have found and needed."""
        self.references, self.needs, self.optional, self.assigns = {}, set(), set(), set()

    def _dump(self, obj: object) -> None:
        if self._pickler is None:
            self._pickler = self._new_pickler()
        try:
            self._pickler.dump(obj)
            if self._deferred:
                self._buffers = [Part.of(buffer()) if callable(buffer) else buffer for buffer in self._buffers]
        except BaseException:
            self._reset()
            self._pickler, self._failed = None, self._pickler if self.extents is not None else None
            raise
        finally:
            if not self._plain:
                multiprocessing.context.set_spawning_popen(self._outer_popen)

    def _reset(self) -> None:
        self._chunks.clear()
        self._buffers, self._fds, self._keep, self._deferred, self.memo = [], [], [], {}, {}

    def draft(self, obj: object) -> Draft:
        """Pickle `obj`. Until the next call, `seen` tells what was in it."""
        self._plain = True
        if self._pickler is not None:
            self._pickler.clear_memo()
        if self.references:
            self._dump_references()
        self._dump(obj)
        draft = Draft(self)
        self._reset()
        return draft

    def _dump_references(self) -> None:
        """Begin the pickle with the references, and tell the pickler that it has thereby written their objects."""
        references = tuple(self.references.values())
        self._dump(references)
        self._plain = True
        self._chunks[-1] = bytes(self._chunks[-1][:-1]) + pickle.POP  # in place of STOP
        memo = self.seen()
        for reference in references:
            memo[id(reference.obj)] = memo.pop(id(reference))[0], reference.obj
            self.needs.add(reference.owner.key)
        self._pickler.memo = memo

    def reference_to(self, obj: object) -> owners.Reference | None:
        found = owners.find(obj)
        return None if found is None or found.owner is self.inside else found

    def seen_before_failure(self) -> dict[int, tuple[int, object]]:
        return self._failed.memo.copy() if self._failed else {}

    def seen(self) -> dict[int, tuple[int, object]]:
        """Each object of the last draft, by id, with its number in the pickle."""
        memo: dict[int, tuple[int, object]] = self._pickler.memo.copy()
        return memo

    def pack(self, obj: object, storage: Storage = Storage.ONCE) -> Packed:
        self._plain = True
        self._dump(obj)
        chunks = self._chunks
        if len(chunks) == 1 and len(chunks[0]) < _SMALL and not (self._buffers or self._fds or self._keep or self.memo):
            self._pickler.clear_memo()
            small: bytes = chunks.pop()
            return small
        draft = Draft(self)
        self._reset()
        self._pickler.memo = {}  # clearing would leave a large table, to be wiped for every later object
        return draft.store(storage)

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        part = self._deferred.get(id(buffer)) or buffer.raw()
        if isinstance(part, memoryview) and len(part) < _IN_BAND:
            return True
        self._buffers.append(part)
        return False

    def _reduce(self, obj: Any) -> Any:
        if self._plain:  # built-in containers never come here, and so skip this cost
            self._plain = False
            self._outer_popen = multiprocessing.context.get_spawning_popen()
            multiprocessing.context.set_spawning_popen(self if self._carries_descriptors else None)  # type: ignore[arg-type]
        if self.extents is not None and owners.may_own(id(obj)) and (found := self.reference_to(obj)):
            self.references[id(obj)] = found
            return object, ()  # the search makes another draft
        cls = type(obj)
        if id(cls) in self._ordinary and cls not in primitives.reducers:
            return NotImplemented
        if cls is types.FunctionType:
            return functions.reduce_function(obj, self)
        if issubclass(cls, type):
            return self._reduce_class(obj)
        if (backend := reducers.backend_for(cls)) is not None:
            return backend.reduce(obj, self)
        if self.renews_locks and (renewed := reducers.fresh(obj)):
            return renewed
        if issubclass(cls, types.ModuleType):
            return self._reduce_module(obj)
        if files.is_file(cls):
            return files.reduce(obj, self.serializer)
        # A module's own handle is left to the receiver's import of that module.
        if self.inside is None and self.reach is not Reach.CLUSTER and (reopened := databases.reduce(obj)):
            return reopened
        if reducer := reducers.BY_TYPE.get(cls):
            return reducer(obj)
        if cls is _CACHE_WRAPPER:
            return functions.reduce_cache_wrapper(obj, self)
        if callable(obj) and str(cls.__module__).partition(".")[0] in ("jax", "jaxlib"):  # such as jax.nn.relu
            return module_names.reduce_library_function(obj) or reducers.reduce_instance(obj)
        if issubclass(cls, BaseException):
            return reducers.reduce_exception(obj)
        if cls is Descriptor:
            return self._attach(obj).__reduce__() if self._carries_descriptors else NotImplemented
        if hasattr(cls, "_gpupool_shared_id"):
            self.needs.add((SHARED, obj._gpupool_shared_id, ""))
            return binding.resolve, (SHARED, obj._gpupool_shared_id, "")
        if notebook.is_shell(cls):
            return notebook.shell, ()
        is_local = self._carries_descriptors and self.reach is not Reach.CLUSTER
        return progress_bars.reduce_lock(obj, is_local=is_local) or self._reduce_primitive(obj)

    def _reduce_class(self, cls: type) -> Any:
        class_id = script.class_ids.get(cls)
        if class_id is None:
            if script.by_name(cls) or type(cls) in copyreg.dispatch_table:  # a metaclass may have its own reducer
                return NotImplemented
            if reduced := c_types.reduce_class(cls):
                return reduced
            if not cls.__flags__ & classes.HEAP_TYPE:
                return classes.reduce_builtin(cls)
            if place := module_names.name_of_class(cls):
                return getattr, (sys.modules[place[0]], place[1])
            class_id = classes.register(cls)
        self.needs.update(((SKELETON, class_id, ""), (CLASS, class_id, "")))
        return binding.resolve, (CLASS, class_id, "")

    def _reduce_module(self, module: types.ModuleType) -> Any:
        name = module.__name__
        if sys.modules.get(name) is module and (name == script.MAIN or script.importable(name)):
            return importlib.import_module, (name,)
        token = script.token_for_module(module)
        self.optional.update((GLOBAL, token, name) for name in list(vars(module)) if name[:2] != "__")
        return script.module, (token,)

    def _reduce_primitive(self, obj: Any) -> Any:
        """multiprocessing's own objects, and whatever was registered with its pickler."""
        cls = type(obj)
        is_local_proxy = primitives.is_local_proxy(obj)
        is_lock = isinstance(obj, SemLock)
        if self.reach is Reach.CLUSTER and (is_lock or is_local_proxy or cls.__module__ in _LOCAL_MODULES):
            raise RuntimeError(_CANNOT_LEAVE)
        if is_lock and primitives.is_unlinked(obj):
            raise RuntimeError(_FORK_CONTEXT_LOCK)
        # A lock, shared memory or a manager's object is freed with its last reference.
        if is_kept := is_lock or cls.__module__ == "multiprocessing.heap" or primitives.is_proxy(cls):
            self._keep.append(obj)
            # A snapshot is loaded at any later time, by when its maker may have dropped the handle.
            if self.kind == "snapshot" and (token := self._loan(obj)) not in self._fds:
                self._attach(token)
        reducer = primitives.reducers.get(cls)
        if is_lock and reducer is None and cls not in copyreg.dispatch_table:
            return primitives.reduce_lock(obj)
        if reducer is None or cls is functools.partial:
            reduction = reducers.reduce_instance(obj)
            # What a definition's packer leaves alone depends on where the object is found, too.
            if reduction is NotImplemented and not (is_kept or self.keeps_identity or self.renews_locks):
                self._ordinary[id(cls)] = entry_ref(cls, self._ordinary, id(cls))
            return reduction
        # torch's and MXNet's reducers share what should be copied, and lose slice offsets.
        if any(reducer.__module__.partition(".")[0] == b.module for b in _registry.in_use()):
            return NotImplemented
        if cls.__module__ == "multiprocessing.heap":
            return reducers.rebuild_arena, reducer(obj)
        return reducer(obj)

    def _attach(self, descriptor: Descriptor) -> _Attached:
        if self.reach is Reach.CLUSTER:
            raise RuntimeError(_CANNOT_LEAVE)
        self._fds.append(descriptor)
        return _Attached(len(self._fds) - 1)

    def duplicate_for_child(self, fd: int) -> int:
        return self._attach(descriptors.copy_of(fd)).index

    def buffer(self, nbytes: int, fill: Callable[[memoryview], object]) -> object:
        return Part(nbytes, fill).to_bytes() if nbytes < _IN_BAND else self._defer(Part(nbytes, fill))

    def later(self, make: Callable[[], bytes]) -> object:
        return self._defer(make)

    def _defer(self, contents: Part | Callable[[], bytes]) -> object:
        stand_in = pickle.PickleBuffer(bytearray(1))
        self._deferred[id(stand_in)] = contents
        self.memo[stand_in] = None  # so that its id is not used again
        return stand_in

    def copy_bytes(self, target: memoryview, source: memoryview) -> None:
        copying.copy(target, source.cast("B"))

    def shared_file(self, address: int, *, copy_is_fine: Callable[[], bool] | None = None) -> tuple[object, int] | None:
        if not self.inherited:
            return None
        if SharedMappings not in self.memo:
            self.memo[SharedMappings] = SharedMappings()
        mappings: SharedMappings = self.memo[SharedMappings]
        return mappings.locate(address, copy_is_fine)

    def shares_memory(self, owner: object, start: int, stop: int, *, is_all: bool = False) -> bool:
        if self.extents is not None:
            self.extents.setdefault(id(owner), (owner, []))[1].append((start, stop))
            if not is_all:
                self.viewed.add(id(owner))
        return bool(self.aliased.get(owner))

    def receiver_sees(self, gpu: str) -> bool | None:
        if self._receiver_gpus is not None:
            return gpu in self._receiver_gpus
        return None if gpu in inventory.hidden else True

    def lend(self, obj: object, gpu: str) -> object:
        self.lent_gpus.add(gpu)
        return self._loan(obj)

    def _loan(self, obj: object) -> Descriptor:
        """One loan holds all that the object being pickled lends."""
        if "loan" not in self.memo:
            lent: list[object] = []
            self.memo["loan"] = loans.lend(lent), lent
        loan: tuple[Descriptor, list[object]] = self.memo["loan"]
        loan[1].append(obj)
        return loan[0]


@functools.cache
def _pickler_class(serializer: str, has_hook: bool) -> Any:
    base: Any = pickle.Pickler
    if serializer == "dill":
        import dill

        base = dill.Pickler
    # The hook is called for every object, so only a pickler that needs it has it.
    hooks = {"persistent_id": lambda self, obj: self.stand_in(obj)} if has_hook else {}
    return type("Pickler", (base,), hooks)
