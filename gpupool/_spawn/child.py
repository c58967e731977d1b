"""The parent's handle on one child: its channel, its control socket (see `server`) and how it ended."""

from __future__ import annotations

import collections
import contextlib
import errno
import multiprocessing.resource_tracker
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gpupool import _libc
from gpupool._compat import processes
from gpupool._devices.inventory import Device
from gpupool._errors import OutOfResources, TaskTimeoutError, WorkerDiedError, WorkerStartError, describe, warn_once
from gpupool._finalizers import Finalizer
from gpupool._ipc import descriptors
from gpupool._ipc.channel import Channel, socket_pair
from gpupool._ipc.descriptors import Descriptor, wait_readable
from gpupool._spawn import logs, servers, stack_dumps, tree

_PROCESS_GRACE = 1.0  # time to notice, through parent_process(), that the parent has gone
_KILL_SECONDS = 10.0  # a process with a CUDA context can take a while to die
_MOST_REQUESTS = 6
_LIMITS = {
    errno.EMFILE: "This process has run out of file descriptors. Raise `ulimit -n`, or use fewer workers.",
    errno.ENFILE: "The system has run out of file descriptors. Use fewer workers.",
    errno.ETOOMANYREFS: "Too many file descriptors are in transit. Raise `ulimit -n`, or use fewer workers.",
    errno.EAGAIN: "No more processes may start. Raise `ulimit -u` or the container's limit, or use fewer workers.",
    errno.EFBIG: "Shared memory counts as a file, and no file may be written. Raise `ulimit -f`.",
    errno.ENOMEM: "There is not enough memory. Use fewer workers.",
}


workers_on: collections.Counter[str] = collections.Counter()
"""How many of this process's children are pinned to each GPU, by UUID."""
os.register_at_fork(after_in_child=workers_on.clear)


def start_error(cause: BaseException, **where: Any) -> WorkerStartError:
    limit = _LIMITS.get(cause.errno or 0) if isinstance(cause, OSError) else None
    message = f"A worker could not start ({describe(cause)})\n"
    if limit:
        error: WorkerStartError = OutOfResources(message + limit, **where)
        error.errno = cause.errno  # type: ignore[attr-defined]
    elif isinstance(cause, WorkerDiedError):  # which has its own advice, and no traceback
        error = WorkerStartError(f"A worker could not start (WorkerDiedError): {cause.args[0]}", **where)
    else:
        error = WorkerStartError(message + "The traceback above shows where. Fix that, and start again.", **where)
    error.__cause__ = cause
    return error


class Child:
    """`control` turns readable when `poll` has a report to read. It may be a new socket after each `poll`."""

    def __init__(
        self,
        imports: servers.Imports,
        environ: Mapping[str, str],
        *,
        index: int,
        gpus: Sequence[Device],
        pinned: bool,
        is_worker: bool,
    ) -> None:
        self.index, self.gpus = index, tuple(gpus)
        self.pid: int | None = None
        self.exitcode: int | None = None
        self.refusal: OSError | None = None
        """Why no process could be made, if so."""
        self.server_died = self.timed_out = False
        self._imports, self._environ, self._is_worker = imports, environ, is_worker
        self._lock = threading.RLock()
        self._attempts = 0
        self._counted: list[str] = []
        with contextlib.ExitStack() as on_error:
            self._our_end, self._their_end = map(on_error.enter_context, socket_pair())
            self.channel = Channel(self._our_end)
            self.crash_log = Descriptor(_libc.memory_file("gpupool-crash")) if is_worker else None
            self._request()
            on_error.pop_all()
        self._counted = [gpu.uuid for gpu in gpus] if pinned else []
        workers_on.update(self._counted)

    def _request(self) -> None:
        self._attempts += 1
        # If templates keep dying, an import is to blame. Let the child do it, and report what happens.
        imports = self._imports if self._attempts < _MOST_REQUESTS // 2 else servers.Imports()
        control, theirs = socket_pair(socket.SOCK_SEQPACKET)
        with theirs, servers.lock, contextlib.ExitStack() as on_error:
            on_error.enter_context(control)
            self._server = servers.get(imports, self._environ)
            grace = 0.0 if self._is_worker else _PROCESS_GRACE
            self._server.request([theirs.fileno(), self._their_end.fileno()], grace, self._is_worker)
            on_error.pop_all()
        self.control = control

    def poll(self, *, until_started: bool = False) -> int | None:
        """Read the forkserver's reports, without waiting, and return the exit code if there is one."""
        with self._lock:
            while self.exitcode is None and not (until_started and self.pid):
                try:
                    data = self.control.recv(1 << 16, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    break
                except ConnectionResetError:  # reported once, ahead of what the server last said
                    continue
                self._on_report(*(pickle.loads(data) if data else ("lost",)))
            return self.exitcode

    def _on_report(self, report: str, *details: Any) -> None:
        if report == "started":
            self.pid, refused = details
            self._their_end.close()
            logs.debug("%s has started", self)
            for module, reason in refused.items():
                if reason:
                    warn_once(
                        f"importing {module} {reason}, so each worker imports it for itself, which is slower. "
                        f"`python -m gpupool doctor {module}` shows where."
                    )
        elif report == "exited":
            self.pid = details[0]
            logs.debug("%s %s", self, _how_it_ended(details[1]))
            self._end(details[1])
        elif report == "timed out":
            self.timed_out = True
            logs.debug("%s has timed out", self)
        elif report == "refused":
            self.refusal = OSError(details[0], os.strerror(details[0]))
            self._end(1)
        elif self.pid is None and self._attempts < _MOST_REQUESTS:  # its server is stale or dead
            servers.retire(self._server)
            try:
                with self.control:
                    self._request()
            except OSError as error:
                self.refusal = error
                self._end(1)
        else:  # the kernel kills a child whose server has died
            self.server_died = True
            if self.pid:
                tree.kill_descendants(self.pid)
            logs.debug("%s was lost with its forkserver", self)
            self._end(-signal.SIGKILL)

    def _end(self, exitcode: int) -> None:
        self.exitcode = exitcode
        self._their_end.close()
        workers_on.subtract(self._counted)
        self._counted = []
        if exitcode and self.pid:
            _unlink_semaphores(self.pid)

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.poll() is None:
            left = None if deadline is None else deadline - time.monotonic()
            if (
                not wait_readable([self.control], left) and left is not None and left < 2**20
            ):  # poll cuts a longer one short
                break
        return self.exitcode

    def wait_started(self) -> None:
        """Wait until the process exists and has been sent its set-up, or raise why it could not be made."""
        while self.poll(until_started=True) is None and self.pid is None:
            wait_readable([self.control], None)
        if self.pid is None:
            raise start_error(self.refusal or self.death("starting"), **self.where())
        self.channel.flush()

    def kill(self) -> None:
        """Kill the child and all that it started. `wait` tells when that is done."""
        with self._lock:
            if self.poll() is None:
                self._order("kill")
                if self.pid is None:  # its template may be importing for a long time yet
                    self._end(-signal.SIGKILL)

    def enforce_deadlines(self, timeout: float, files: Sequence[Descriptor]) -> None:
        """Have the forkserver run a `Watchdog` with these arguments. Later calls need no `files`."""
        self._order("watch", timeout, [file.fileno() for file in files])

    def _order(self, order: str, timeout: float | None = None, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError, BlockingIOError):  # `poll` will tell what became of the server
            descriptors.send(
                self.control, pickle.dumps((order, timeout)), fds, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
            )

    def close(self) -> None:
        """Release the descriptors. The server then kills the child, if it still runs."""
        with self._lock:
            if self.exitcode is None:
                self._end(-signal.SIGKILL)
            self.channel.close()
            self.control.close()
            if self.crash_log:
                self.crash_log.close()

    def finalizers(self) -> list[Finalizer]:
        """For a child that has started: objects that close its sockets when dropped, and run no Python code."""
        return [Finalizer(socket.SocketType.close, end) for end in (self._our_end, self.control)]

    def __str__(self) -> str:
        return f"{f'worker {self.index}' if self._is_worker else 'process'} (pid {self.pid})"

    def where(self) -> dict[str, Any]:
        """The attributes by which an error names this child."""
        return {"worker": self.index, "pid": self.pid, "gpus": tuple(gpu._entry for gpu in self.gpus)}

    def death(self, doing: str = "running a task") -> WorkerDiedError:
        """Describe the end of a child that should not have ended. Call it before `close`."""
        code = self.exitcode or 0
        stack = os.pread(self.crash_log.fileno(), 1 << 16, 0).decode(errors="replace") if self.crash_log else ""
        advice = "Look for a call to os._exit(), or to exit() in C code."
        if code < 0:
            advice = "A crash in native code is the usual cause." if stack else "Something sent it that signal."
        if self.server_died:
            advice = "Its forkserver was killed, which ends that server's workers."
        elif code == -signal.SIGKILL:
            advice = "The system may have run out of memory: see `dmesg`, and try fewer workers or smaller tasks."
        message = f"A worker {_how_it_ended(code)} while {doing}\n{advice}\n{stack}".rstrip()
        return WorkerDiedError(message, exitcode=self.exitcode, stack=stack, **self.where())


def timeout_error(message: str, timeout: float, death: BaseException | None, **where: Any) -> TaskTimeoutError:
    """For a worker that was killed at its deadline. Its `death` has the stack."""
    stack = stack_dumps.readable(getattr(death, "stack", ""))
    place = f"\nThe task was here (most recent call last):\n{stack.rstrip()}" if stack else ""
    return TaskTimeoutError(message + place, timeout=timeout, stack=stack, **where)


def _how_it_ended(exitcode: int) -> str:
    if exitcode >= 0:
        return f"exited with code {exitcode}"
    return f"was killed by {next((s.name for s in signal.Signals if s == -exitcode), f'signal {-exitcode}')}"


def kill_all(children: Collection[Child]) -> None:
    """Kill them, and wait with a deadline until they have gone."""
    for child in children:
        child.kill()
    deadline = time.monotonic() + _KILL_SECONDS
    for child in children:
        child.wait(deadline - time.monotonic())


def semaphore_prefix(pid: int) -> str:
    """Marks a child's semaphores, and its own children's, so that they can be found after a kill."""
    return f"{processes.semaphore_prefix()}-g{pid}"


def _unlink_semaphores(pid: int) -> None:
    prefix = f"sem.{semaphore_prefix(pid)[1:]}-"
    with contextlib.suppress(OSError):
        for name in os.listdir("/dev/shm"):
            if name.startswith(prefix):
                os.unlink(f"/dev/shm/{name}")
                # Registered first, as the tracker complains of a name that the child had no time to give it.
                multiprocessing.resource_tracker.register(f"/{name[4:]}", "semaphore")
                multiprocessing.resource_tracker.unregister(f"/{name[4:]}", "semaphore")
