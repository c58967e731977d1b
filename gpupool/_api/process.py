"""`Process`: the standard one's interface, on a child of the forkserver."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing.process
import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from gpupool._compat.processes import CleanProcess, call_of
from gpupool._finalizers import entry_ref
from gpupool._ipc.descriptors import wait_readable
from gpupool._options import WorkerOptions, argument_tuple
from gpupool._serialize import culprit
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.packer import Packer
from gpupool._spawn import relay
from gpupool._spawn.child import Child
from gpupool._spawn.launcher import Launcher
from gpupool._threads import BackgroundThread

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from gpupool._options import WorkerKeywords

_NO_OPTIONS = WorkerOptions()
_started_with: dict[int, tuple[object, itertools.count[int]]] = {}  # by the id of the options, while they live
_start_lock = threading.RLock()
_finalizers_of: dict[int, object] = {}
"""Each Popen's. If it held them itself and were collected in a cycle, its sockets could be freed first, and warn."""


def _after_fork() -> None:
    global _start_lock
    _start_lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def _next_number(options: WorkerOptions) -> int:
    """How many processes have started with these options."""
    entry = entry_ref(options, _started_with, id(options)), itertools.count()
    return next(_started_with.setdefault(id(options), entry)[1])


def _named_parts(process: Any) -> dict[str, object]:
    target, args, kwargs = call_of(process)
    parts = culprit.name_arguments(target, args, kwargs) if target else {}
    own = {f"{type(process).__name__}.{k}": v for k, v in vars(process).items() if not k.startswith("_")}
    return {**parts, **own, culprit.name_of(target): target, "process": process}


class Popen:
    """What `BaseProcess` drives. The channel stays open while the child runs, as its `parent_process()` watches it."""

    method = "gpupool"

    def __init__(self, process: multiprocessing.process.BaseProcess, options: WorkerOptions) -> None:
        launcher = Launcher(options, 1, default_devices="inherit", default_threads=None, capture=False)
        try:
            with _start_lock:  # or two threads would both take the emptiest GPU
                gpus = launcher.least_used_gpus()
                launcher.request(0, gpus=gpus, is_worker=False)
            launcher.capture()
            packer = Packer(options.serializer, "link", inherited=True, receiver_gpus=launcher.visible_uuids(gpus))
            body = Pickled(process, _named_parts(process), options.serializer, packer=packer)
            self._child = child = launcher.start(0, body, stream=_next_number(options))
        finally:
            launcher.cancel_requests()
        self._owner = os.getpid()
        try:
            child.wait_started()
        except BaseException:
            child.close()
            raise
        _finalizers_of[id(self)] = entry_ref(self, _finalizers_of, id(self)), child.finalizers()
        assert child.pid is not None
        self.pid, self.sentinel = child.pid, child.control.fileno()
        self._kept = body.kept() + body.constants() + launcher.script_state.kept
        self._relay = None
        may_speak = options.gpu_memory or launcher.script_state.sends_messages
        if launcher.levels.levels.any_handler or relay.redirected_streams() or may_speak:
            self._relay = BackgroundThread(lambda: _relay_messages(child), "relay")
            self._relay.start()

    @property
    def returncode(self) -> int | None:
        return self._child.exitcode

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        return self.wait(0 if flag == os.WNOHANG else None)

    def wait(self, timeout: float | None = None) -> int | None:
        if self._owner != os.getpid():
            return self._child.exitcode
        exitcode = self._child.wait(timeout)
        if exitcode is not None:
            self._kept = []
            if self._relay and self._relay is not threading.current_thread():
                self._relay.join(1.0)
        return exitcode

    def _signal(self, signum: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signum)

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self._child.close()


def _relay_messages(child: Child) -> None:
    with contextlib.suppress(OSError, ValueError):  # another thread has closed the process
        while not child.channel.closed:
            wait_readable([child.channel, child.control], None)
            ended = wait_readable([child.control], 0)
            for message in child.channel.arrived():
                relay.deliver(*message)
            if ended:
                return


class Process(CleanProcess):
    """A `multiprocessing.Process` that starts clean and takes closures. The keywords are the worker options.

    It sees the same GPUs as its parent. Given `devices`, it takes the one with the fewest gpupool workers.
    """

    __module__ = "gpupool"
    _worker_options = _NO_OPTIONS

    def __init__(
        self,
        group: None = None,
        target: Callable[..., object] | None = None,
        name: str | None = None,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = MappingProxyType({}),
        *,
        daemon: bool | None = None,
        **worker_options: Unpack[WorkerKeywords],
    ) -> None:
        super().__init__(group, target, name, argument_tuple("args", args), kwargs or {}, daemon=daemon)
        if worker_options:
            self._worker_options = self._worker_options.updated(worker_options)

    @classmethod
    def _Popen(cls, process: Any) -> Popen:
        # After `install`, a standard Process comes here too.
        return Popen(process, getattr(process, "_worker_options", cls._worker_options))


def process_class(options: WorkerOptions | None) -> type[Process]:
    """A context's `Process`. It must be a class, since users derive from it."""
    if options is None:
        return Process
    return type("Process", (Process,), {"_worker_options": options, "__module__": "gpupool"})
