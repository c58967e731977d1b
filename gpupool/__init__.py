"""multiprocessing for GPUs: fork's convenience, spawn's safety, and a GPU for each worker.

Importing this package starts nothing, and loads most names only when they are first used.
"""

import sys as _sys

if _sys.platform != "linux":
    raise ImportError(f"gpupool runs only on Linux, and this is {_sys.platform}. On Windows, use WSL 2.")

from multiprocessing import (
    AuthenticationError,
    BufferTooShort,
    ProcessError,
    TimeoutError,
    active_children,
    current_process,
    parent_process,
    reducer,
)

from gpupool import _late_imports, _renamed  # noqa: F401
from gpupool._api.context import Context, get_context
from gpupool._api.context import default as _default

__version__ = "0.2.0"

Array = _default.Array
Barrier = _default.Barrier
BoundedSemaphore = _default.BoundedSemaphore
Condition = _default.Condition
Event = _default.Event
JoinableQueue = _default.JoinableQueue
Lock = _default.Lock
Manager = _default.Manager
Pipe = _default.Pipe
Queue = _default.Queue
RLock = _default.RLock
RawArray = _default.RawArray
RawValue = _default.RawValue
Semaphore = _default.Semaphore
SimpleQueue = _default.SimpleQueue
Value = _default.Value
allow_connection_pickling = _default.allow_connection_pickling
cpu_count = _default.cpu_count
freeze_support = _default.freeze_support
get_all_start_methods = _default.get_all_start_methods
get_logger = _default.get_logger
get_start_method = _default.get_start_method
log_to_stderr = _default.log_to_stderr
set_executable = _default.set_executable
set_forkserver_preload = _default.set_forkserver_preload
set_start_method = _default.set_start_method

_LAZY = {
    "_api.executor": ["ProcessPoolExecutor"],
    "_compat.install": ["install"],
    "_api.pool": ["Pool"],
    "_api.process": ["Process"],
    "_backend": ["Backend", "Transfer"],
    "_errors": [
        "DeviceError",
        "Error",
        "SerializationError",
        "TaskTimeoutError",
        "WorkerDiedError",
        "WorkerStartError",
    ],
    "_devices.inventory": ["Device", "devices"],
    "_identity": ["Worker", "current_device", "current_worker"],
    "_pool.checkpoint": ["Checkpoint"],
    "_registry": ["register_backend"],
    "_serialize.shared": ["Shared", "share"],
    "_service.service": ["Service"],
    "_spawn.preloads": ["start"],
}
_OWN_MODULES = "pool", "data", "vector"
_STANDARD_MODULES = (
    *("connection", "context", "dummy", "managers", "process", "queues", "reduction"),
    *("resource_tracker", "shared_memory", "sharedctypes", "synchronize", "util"),
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpupool._api.executor import ProcessPoolExecutor
    from gpupool._api.pool import Pool
    from gpupool._api.process import Process
    from gpupool._backend import Backend, Transfer
    from gpupool._compat.install import install
    from gpupool._devices.inventory import Device, devices
    from gpupool._errors import (
        DeviceError,
        Error,
        SerializationError,
        TaskTimeoutError,
        WorkerDiedError,
        WorkerStartError,
    )
    from gpupool._identity import Worker, current_device, current_worker
    from gpupool._pool.checkpoint import Checkpoint
    from gpupool._registry import register_backend
    from gpupool._serialize.shared import Shared, share
    from gpupool._service.service import Service
    from gpupool._spawn.preloads import start
else:

    def __getattr__(name):
        from importlib import import_module

        if name in _OWN_MODULES:
            return import_module(f"gpupool.{name}")
        if name in _STANDARD_MODULES:  # for `mp.connection.wait` and the like
            return import_module(f"multiprocessing.{name}")
        for module, names in _LAZY.items():
            if name in names:
                globals()[name] = getattr(import_module(f"gpupool.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'gpupool' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]


del TYPE_CHECKING

__all__ = [
    "Array", "AuthenticationError", "Backend", "Barrier", "BoundedSemaphore", "BufferTooShort", "Checkpoint",
    "Condition",
    "Context", "Device", "DeviceError", "Error", "Event", "JoinableQueue", "Lock", "Manager", "Pipe", "Pool",
    "Process", "ProcessError", "ProcessPoolExecutor", "Queue", "RLock", "RawArray", "RawValue", "Semaphore",
    "SerializationError", "Service", "Shared", "SimpleQueue", "TaskTimeoutError", "TimeoutError", "Transfer", "Value",
    "Worker", "WorkerDiedError", "WorkerStartError", "active_children", "allow_connection_pickling",
    "cpu_count", "current_device", "current_process", "current_worker", "devices", "freeze_support",
    "get_all_start_methods", "get_context", "get_logger", "get_start_method", "install", "log_to_stderr",
    "parent_process", "reducer", "register_backend", "set_executable", "set_forkserver_preload",
    "set_start_method", "share", "start",
]  # fmt: skip
