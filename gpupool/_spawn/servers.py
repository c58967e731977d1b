"""The user's side of the forkservers: one for each set of imports and of the variables that imports read."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import json
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder

from gpupool import _libc, _registry
from gpupool._compat import interpreter
from gpupool._ipc import descriptors
from gpupool._ipc.channel import socket_pair
from gpupool._ipc.descriptors import Descriptor, close_on_fork
from gpupool._spawn.signals import JOB_SIGNALS

_MOST_KEPT = 4
_READ_AT_IMPORT = (
    *("CUDA_", "CUDNN_", "CUBLAS_", "NVIDIA_", "TORCH", "PYTORCH", "MXNET_", "JAX_", "XLA_", "CUPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_"),
    *("LD_", "MALLOC_", "GLIBC_", "PYTHON", "LANG", "LC_"),
)
# Read only when CUDA starts, or set by torch itself as it runs.
_READ_LATER = {
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MODULE_LOADING"),
    *("PYTORCH_NVML_BASED_CUDA_CHECK", "TORCHINDUCTOR_CACHE_DIR"),
}
_INTERNALS = ["gpupool._pool.worker", "gpupool._api.process", "gpupool._compat.queues"]
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:-1]; import json; config = json.loads(sys.argv[-1]); "
    "from gpupool._spawn.server import main; main(config)"
)


@dataclasses.dataclass(frozen=True)
class Imports:
    frameworks: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    branch: bytes | None = None
    """A pickled `branch.Plan`, for further imports."""


def _origin(module: str) -> str | None:
    """Where a module would come from now, so that a change of `sys.path` gets a new template."""
    top = module.partition(".")[0]
    spec = getattr(sys.modules.get(top), "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    return getattr(spec, "origin", None)


def _search_path() -> list[str]:
    """Ours, with a way to this copy of gpupool, which comes first if the path now leads to another."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    root, path = os.path.dirname(package), interpreter.search_path()
    found = getattr(PathFinder.find_spec("gpupool", path), "origin", None)
    return [root, *path] if found and os.path.dirname(os.path.abspath(found)) != package else [*path, root]


class Server:
    is_guess = False
    """True while nothing has asked for a server that was started on a guess."""
    _first_environment: Mapping[str, str] | None = None
    """Until its first request, if it imports modules of the user's choice: those may read any variable."""

    def __init__(self, imports: Imports, environment: Mapping[str, str]) -> None:
        if not all(module.startswith("gpupool.") for module in imports.modules):
            self._first_environment = environment
        self._requests, theirs = socket_pair(socket.SOCK_SEQPACKET)
        with theirs:
            lifeline, self._lifeline = (close_on_fork(Descriptor(fd)) for fd in os.pipe())
            plugins = {type(backend).__module__ for backend in _registry.known()}
            config = {
                **dataclasses.asdict(imports),
                "internals": _INTERNALS + sorted(name for name in plugins if name.startswith("gpupool_")),
                "refused": {},
                "requests": theirs.fileno(),
                "owner": os.getpid(),
            }
            # Each entry of the path is an argument by itself, since one argument holds only 128 KiB.
            command = interpreter.command(_PROGRAM, *_search_path(), json.dumps(config))
            environment = interpreter.fitting(environment, command)  # each child is sent the whole of it
            self._process = _popen_uninterruptible(command, lifeline.fileno(), theirs.fileno(), environment)

    def began_too_early(self, environment: Mapping[str, str]) -> bool:
        first = self._first_environment
        return first is not None and any(name not in _READ_LATER for name, _ in first.items() ^ environment.items())

    def request(self, fds: Sequence[int], grace: float, is_worker: bool) -> None:
        """A server that has died shows as end-of-file on the control socket, like one that dies a moment later."""
        global has_made_request
        has_made_request, self._first_environment = True, None
        with contextlib.suppress(ConnectionError):
            descriptors.send(self._requests, pickle.dumps((grace, is_worker)), fds)

    def stop_taking_requests(self) -> None:
        self._requests.close()

    def has_ended(self, patience: float = 0.0) -> bool:
        deadline = time.monotonic() + patience
        while self._process.poll() is None:  # `wait` doubles its pauses, and so can take twice as long as the exit
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        self.disconnect()
        return True

    def abandon(self) -> None:
        """We shall never wait for it, so Popen must not warn that it still runs."""
        self._process.returncode = 0

    def disconnect(self) -> None:
        self._requests.close()
        self._lifeline.close()


class Branch(Server):
    """A server that `trunk` forks (see `branch`). It ends with its control socket, as any child of a server does."""

    def __init__(self, trunk: Server, plan: bytes) -> None:
        self._trunk, self._pid, self._has_ended = trunk, None, False
        self._requests, requests = socket_pair(socket.SOCK_SEQPACKET)
        self._control, control = socket_pair(socket.SOCK_SEQPACKET)
        with requests, control, open(_libc.memory_file("gpupool-imports"), "wb") as file:
            file.write(plan)
            file.flush()
            descriptors.send(self._requests, b"?", [file.fileno()])
            trunk.request([control.fileno(), requests.fileno()], 0.0, True)

    @property
    def pid(self) -> int | None:
        self.has_ended()
        return self._pid

    def has_ended(self, patience: float = 0.0) -> bool:
        with contextlib.suppress(BlockingIOError, ConnectionResetError):
            while not self._has_ended:
                data = self._control.recv(1 << 16, socket.MSG_DONTWAIT)
                report, *details = pickle.loads(data) if data else ("lost",)
                if report == "started":
                    self._pid = details[0]
                else:
                    self.disconnect()
                if report == "stale":
                    retire(self._trunk)
        return self._has_ended

    def abandon(self) -> None:
        pass

    def disconnect(self) -> None:
        self._has_ended = True
        self._requests.close()
        self._control.close()


def _popen_uninterruptible(
    command: list[str], stdin: int, requests: int, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    # The mask survives the exec, so a Ctrl-C cannot print a second traceback from the starting interpreter.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        # If the script's own file has the number of a closed stream, the exec would leave that number free.
        out, err = (None if os.get_inheritable(fd) else subprocess.DEVNULL for fd in (1, 2))
        return subprocess.Popen(
            command,
            stdin=stdin,
            stdout=out,
            stderr=err,
            pass_fds=[requests],
            env=environment,
            cwd=interpreter.directory(),
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


_servers: dict[object, Server] = {}  # the most recently used is last
_branches: dict[object, Server] = {}
_leaving: list[Server] = []
lock = threading.RLock()
"""Held from `get` until `request`, so that no other thread retires the server in between."""
_registered_in = 0
has_made_request = False


def get(imports: Imports, environ: Mapping[str, str], *, is_guess: bool = False) -> Server:
    """The server for these imports and the present environment, started if need be. It does not wait.

    One that was started on a guess is ended as soon as another has to be started, as the guess was wrong.
    """
    global _registered_in
    environment = {**interpreter.present_environment(), **environ}
    read = {k: v for k, v in environment.items() if k.startswith(_READ_AT_IMPORT) and k not in _READ_LATER}
    origins = tuple(map(_origin, imports.frameworks + imports.modules))
    user = os.getresuid(), os.getresgid(), tuple(os.getgroups())  # a script may give up its privileges
    key = imports, origins, frozenset({**read, **environ}.items()), multiprocessing.spawn.get_executable(), user
    with lock:
        for ended in [server for server in list(_leaving) if server.has_ended()]:
            _leaving.remove(ended)
        kept = _servers if imports.branch is None else _branches
        if key in kept and kept[key].began_too_early(environment):
            kept[key].disconnect()
            retire(kept[key])
        server = kept.pop(key, None)
        if server is None or server.has_ended():
            if imports.branch is None:
                for wrong in [other for other in _servers.values() if other.is_guess]:
                    retire(wrong)
                    wrong.disconnect()
                server = Server(imports, environment)
                server.is_guess = is_guess
            else:
                server = Branch(get(dataclasses.replace(imports, branch=None), environ), imports.branch)
        kept[key] = server
        server.is_guess &= is_guess
        if len(kept) > _MOST_KEPT:
            retire(next(iter(kept.values())))
        if _registered_in != os.getpid():
            _registered_in = os.getpid()
            multiprocessing.util.Finalize(None, stop_all, exitpriority=-100)  # after children are joined
        return server


def retire(server: Server) -> None:
    """Use `server` no more. It exits when its last child has."""
    with lock:
        kept = _branches if isinstance(server, Branch) else _servers
        for key in [key for key, value in kept.items() if value is server]:
            del kept[key]
            server.stop_taking_requests()
            _leaving.append(server)


def stop_all() -> None:
    with lock:
        everyone = [*_servers.values(), *_branches.values(), *_leaving]
        for server in everyone:
            server.disconnect()
        _servers.clear()
        _branches.clear()
        _leaving.clear()
        for server in everyone:
            if not server.has_ended(patience=0.3):
                server.abandon()  # it is waiting out a child's grace period, and then exits by itself


def _after_fork() -> None:
    global lock
    lock = threading.RLock()
    for server in *_servers.values(), *_branches.values(), *_leaving:
        server.abandon()
    _servers.clear()
    _branches.clear()
    _leaving.clear()


os.register_at_fork(after_in_child=_after_fork)
