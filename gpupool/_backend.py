"""The plug-in interface: all that gpupool needs to know about a framework."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from gpupool._devices import inventory


class Transfer(Protocol):
    """One object on its way to another process, as `Backend.reduce` sees it."""

    __module__: str = "gpupool"

    kind: Literal["copy", "link", "snapshot"]
    """What the receiver must get.

    - ``"copy"``: a private copy (a task's arguments and results, and globals).
    - ``"link"``: the same GPU memory, if it can (a Process's arguments, queues and pipes).
    - ``"snapshot"``: the present value, which many receivers will only read (`share`).
    """

    inherited: bool
    """Whether a fork would have inherited it: a global, a capture, or an initializer's or a Process's argument."""

    memo: dict[Any, Any]
    """Scratch space that lasts for this object, so that arrays which share memory can go on doing so."""

    def buffer(self, nbytes: int, fill: Callable[[memoryview], object]) -> object:
        """Return a stand-in that unpickles as a writable buffer of `nbytes`.

        `fill` writes the contents straight into the memory that travels. It must not keep the view.
        It runs once the whole object has been pickled, by when an address taken earlier may be stale.
        """

    def later(self, make: Callable[[], bytes]) -> object:
        """Return a stand-in that unpickles as a buffer of what `make` returns, once the whole object has been pickled.

        It is for what depends on all of the object's arrays, such as the handle of one allocation that holds them.
        """

    def copy_bytes(self, target: memoryview, source: memoryview) -> None:
        """For a `fill`: copy a C-contiguous block of host memory, on several cores if it is large."""

    def shared_file(self, address: int, *, copy_is_fine: Callable[[], bool] | None = None) -> tuple[object, int] | None:
        """If a fork would have shared the memory at `address`: a stand-in for its file, and the offset in that.

        The stand-in unpickles as an `mmap`. The first call for an object takes a millisecond or so.
        Shared memory with no file gives None, and the user a warning, unless `copy_is_fine` then returns True.
        """

    def shares_memory(self, owner: object, start: int, stop: int, *, is_all: bool = False) -> bool:
        """For an inherited array over these bytes of `owner`'s memory: whether other arrays that cross use them too.

        If so, reduce it to a view of `owner`. Ask for an array that `is_all` of that memory as well.
        """

    def receiver_sees(self, gpu: str) -> bool | None:
        """Whether the receiver can see the GPU with this id, or None if it may or may not."""

    def lend(self, obj: object, gpu: str) -> object:
        """Keep `obj`, which lives on `gpu`, until every receiver has dropped the returned token or died.

        A receiver must keep the token until its GPU has finished reading. One that cannot see `gpu`, or that
        fails to load a snapshot, is sent a copy of the snapshot instead. If a snapshot cannot be made after this
        call, it is made again for receivers that see no GPU.
        """


class Backend:
    """What gpupool must know about one framework. Every method has a default that does nothing.

    A backend is *in use* in a process once its `module` is imported there. Its own module must not import
    the framework at the top, and an instance must be picklable. Unless a method says otherwise, it runs in
    a worker, after pinning and after the import, and must not start CUDA.
    """

    __module__ = "gpupool"

    name: str = ""
    """What users pass as ``backend=``."""

    can_limit_memory: bool = False
    """Whether `environment` or `limit_memory` enforces ``gpu_memory=``."""

    @property
    def module(self) -> str:
        """The framework's top-level module."""
        return self.name

    # In the parent, where the framework may not be imported.

    def validate(self) -> None:
        """Raise an error that gives the fix if the framework, named as the backend, cannot work here."""

    def supports_gpu(self) -> bool:
        """Whether the installed build can use a GPU."""
        return True

    def preload(self, threads: int | None) -> Sequence[str]:
        """The modules to import once, before the fork, for workers with this thread limit."""
        return (self.module,)

    def environment(self, *, workers_on_gpu: int, memory_fraction: float | None) -> Mapping[str, str]:
        """Variables for a worker that has a GPU, set after the fork. Those that the user set win."""
        return {}

    # In the parent, only if the framework is in use there.

    def capture_settings(self) -> Any:
        """Return the global settings that workers should share, for `apply_settings`."""
        return None

    def current_gpu(self) -> int | None:
        """The index of the GPU that the user has made current, if any."""
        return None

    # In a worker.

    def apply_settings(self, settings: Any) -> None:
        """Adopt what `capture_settings` returned in the parent."""

    def limit_threads(self, threads: int) -> None:
        """Limit the framework's own CPU threads. BLAS and OpenMP are limited already."""

    def select_gpu(self, index: int) -> None:
        """Make this GPU the current one, as it was in the parent."""

    def limit_memory(self, fraction: float) -> None:
        """Cap this worker at a fraction of each of its GPUs."""

    def start(self, index: int) -> None:
        """Start CUDA on this GPU. Only a named backend is asked to."""

    def seed(self, seed: int) -> None:
        """Seed the framework's global generators with a 64-bit number."""

    def check_health(self) -> None:
        """After each task: wait for its GPU work, and raise if the context is spoiled. Keep it cheap."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether `error` says that the GPU ran out of memory."""
        return False

    def release_memory(self) -> None:
        """Give cached GPU memory back, after running out."""

    # In any process.

    def device(self, index: int | None) -> Any:
        """The framework's handle for a GPU, or for the CPU if `index` is None."""
        return "cpu" if index is None else f"cuda:{index}"

    def reduces(self, cls: type) -> bool:
        """Whether `reduce` wants to see instances of `cls`. The answer is cached."""
        return False

    def reduce(self, obj: Any, transfer: Transfer) -> Any:
        """Return a ``__reduce__`` tuple for `obj`, or NotImplemented to pickle it as usual.

        An unchanged object must give the same bytes each time: that is how gpupool knows that a global
        need not be sent again.
        """
        return NotImplemented

    def flat_form(self, cls: type) -> tuple[Callable[[Any], Any], Callable[[Any], Any]] | None:
        """For speed alone: two functions by which a pool sends many small instances of `cls` without a pickle each.

        The first gives an instance's fields, or None to have it pickled. Fields are a few kilobytes at most of
        built-in numbers, strings, bytes and tuples. The second, which must be picklable, builds from those a private
        copy, the same as pickling would give.
        """
        return None

    # For a `Service`. Arrays cross as bytes, so each side may use another framework. `gpu` is None for the CPU.

    def is_array(self, cls: type) -> bool:
        """Whether `to_host` wants to see instances of `cls`. The answer is cached."""
        return False

    def to_host(self, array: Any) -> tuple[str, tuple[int, ...], memoryview | bytes] | None:
        """An array's dtype as NumPy names it, its shape, and its bytes in C order. None if it has no such form."""
        return None

    def from_host(
        self, dtype: str, shape: tuple[int, ...], fill: Callable[[memoryview], object], gpu: int | None
    ) -> Any:
        """A new array, whose bytes `fill` writes into host memory. None leaves this dtype or device to NumPy."""
        return None

    def prepare_model(self, func: Any, gpu: int | None) -> Any:
        """Return `func`. If it is a model, first move it to the device and put it in inference mode."""
        return func

    def inference(self) -> contextlib.AbstractContextManager[object]:
        """The context in which a batch runs, so that no gradients are recorded."""
        return contextlib.nullcontext()

    def padded_size(self, size: int, largest: int) -> int:
        """The size to pad a batch to, for a framework that compiles anew for each."""
        return size

    @staticmethod
    def gpu_id(index: int) -> str:
        """A name for this process's GPU `index` that means the same GPU in every process."""
        gpus = inventory.visible()
        return gpus[index].uuid if index < len(gpus) else ""

    @staticmethod
    def gpu_index(gpu: str) -> int | None:
        """Where an array from that GPU belongs here: the same GPU, else our own, else None for the CPU."""
        gpus = inventory.visible()
        return next((own.index for own in gpus if own.uuid == gpu), 0 if gpus else None)
