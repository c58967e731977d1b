"""The standard queues, pipes and manager, carrying whatever gpupool's pickler can.

They have no hook for another pickler, so this module builds on their private parts, and patches a few. The patches
wait until a process first has one of gpupool's locks, pipes or managers.
"""

from __future__ import annotations

import functools
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.reduction
import multiprocessing.synchronize
import multiprocessing.util
import os
import pickle
import shutil
import tempfile
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpupool._serialize import bundles

_LONGEST_SOCKET_PATH = 107
_patching = threading.RLock()
_is_patched = False


class Wrapped:
    """Has the standard pickler use ours. It unpickles as the object itself."""

    __slots__ = "obj", "serializer"

    def __init__(self, obj: object, serializer: str) -> None:
        _patch()
        self.obj, self.serializer = obj, serializer

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (bundles.dumps(self.obj, self.serializer),)


class Lock(multiprocessing.synchronize.Lock):
    """A standard lock that marks the queue built on it as ours."""

    _serializer = "cloudpickle"

    def __init__(self, *, ctx: Any) -> None:
        _patch()
        super().__init__(ctx=ctx)

    def __getstate__(self) -> tuple[Any, str]:
        return super().__getstate__(), self._serializer

    def __setstate__(self, state: tuple[Any, str]) -> None:
        _patch()
        super().__setstate__(state[0])  # type: ignore[misc]
        self._serializer = state[1]


def _wrapping(put: Any) -> Any:
    @functools.wraps(put)
    def wrapping_put(queue: Any, obj: object, *args: Any, **kwargs: Any) -> Any:
        lock = getattr(queue, "_rlock", None)
        return put(queue, Wrapped(obj, lock._serializer) if type(lock) is Lock else obj, *args, **kwargs)

    return wrapping_put


def _unwrapping(feed: Any) -> Any:
    """An executor's error handler must see the object that it put, or its future would never end."""

    def unwrap(on_error: Any, error: Exception, obj: object) -> None:
        on_error(error, obj.obj if type(obj) is Wrapped else obj)

    def unwrapping_feed(*args: Any) -> None:
        is_handler = [getattr(arg, "__name__", "") == "_on_queue_feeder_error" for arg in args]
        feed(*(functools.partial(unwrap, a) if hit else a for a, hit in zip(args, is_handler, strict=True)))

    return staticmethod(unwrapping_feed)


def _shortening(arbitrary_address: Any) -> Any:
    @functools.wraps(arbitrary_address)
    def short_address(family: str) -> Any:
        address = arbitrary_address(family)
        if family != "AF_UNIX" or len(os.fsencode(address)) <= _LONGEST_SOCKET_PATH:
            return address
        folder = tempfile.mkdtemp(prefix="pymp-", dir="/tmp" if os.access("/tmp", os.W_OK) else "/dev/shm")
        multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100)
        return os.path.join(folder, "listener")

    return short_address


def _patch() -> None:
    global _is_patched, bundles
    if _is_patched:
        return
    from gpupool._serialize import bundles  # not at the top, which `install` imports, nor in a queue's thread

    with _patching:
        if _is_patched:
            return
        standard: Any = multiprocessing
        # Libraries that take a context, concurrent.futures among them, build the standard queue classes themselves
        # and ask the context only for locks. So those classes must do the wrapping. Other queues are unaffected.
        for cls in standard.queues.Queue, standard.queues.JoinableQueue, standard.queues.SimpleQueue:
            cls.put = _wrapping(cls.put)
        standard.queues.Queue._feed = _unwrapping(standard.queues.Queue._feed)
        # A manager listens on a socket under TMPDIR, and so does a process that puts a descriptor in a queue.
        standard.connection.arbitrary_address = _shortening(standard.connection.arbitrary_address)
        _is_patched = True


class Connection(multiprocessing.connection.Connection):
    _serializer = "cloudpickle"

    def send(self, obj: object) -> None:
        self._check_closed()  # type: ignore[attr-defined]
        self._check_writable()  # type: ignore[attr-defined]
        self._send_bytes(bundles.dumps(obj, self._serializer))  # type: ignore[attr-defined]


def upgrade(connection: Any, serializer: str = "cloudpickle") -> Connection:
    _patch()
    connection.__class__, connection._serializer = Connection, serializer
    return connection  # type: ignore[no-any-return]


def upgrade_simple_queue(queue: Any, serializer: str) -> None:
    upgrade(queue._writer, serializer)  # the standard Pool writes to it directly


def _rebuild_connection(serializer: str, rebuild: Any, arguments: tuple[Any, ...]) -> Connection:
    return upgrade(rebuild(*arguments), serializer)


def _reduce_connection(connection: Connection) -> tuple[Any, ...]:
    standard = multiprocessing.connection.reduce_connection(connection)  # type: ignore[attr-defined]
    return _rebuild_connection, (connection._serializer, *standard)


multiprocessing.reduction.register(Connection, _reduce_connection)


class _Listener(multiprocessing.connection.Listener):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _patch()
        super().__init__(*args, **kwargs)

    def accept(self) -> Connection:
        return upgrade(super().accept())


def _client(*args: Any, **kwargs: Any) -> Connection:
    return upgrade(multiprocessing.connection.Client(*args, **kwargs))


class _ProtocolName(str):
    """A proxy carries this name, and loading it imports this module, which registers the protocol."""


MANAGER_PROTOCOL = _ProtocolName("gpupool")
MANAGER_ENDS = multiprocessing.managers.listener_client[MANAGER_PROTOCOL] = _Listener, _client  # type: ignore[attr-defined]
