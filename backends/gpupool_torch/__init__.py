"""gpupool's backend for PyTorch."""

from __future__ import annotations

import functools
import importlib.util
import os
import runpy
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from gpupool import Backend, Transfer

# Each is a path from `torch.backends`. The precisions exist from torch 2.9, beside the older `allow_tf32`.
_FLAGS = "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled"
_PRECISIONS = (
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
)


@functools.cache
def _is_cuda_build() -> bool:
    spec = importlib.util.find_spec("torch")  # the parent need not have imported it
    if spec is None or spec.origin is None:
        return False
    return runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py")).get("cuda") is not None


def _owner(path: str) -> tuple[Any, str]:
    *steps, name = path.split(".")
    return functools.reduce(getattr, steps, sys.modules["torch"].backends), name


def _read(getter: Any) -> Any:
    try:
        return getter()
    except (AttributeError, RuntimeError):  # not in this version, or set through the other TF32 interface
        return None


def _settings() -> dict[str, Any]:
    import torch

    getters = {
        "dtype": torch.get_default_dtype,
        "matmul": torch.get_float32_matmul_precision,
        "deterministic": lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
    }
    for path in *_FLAGS, "cudnn.allow_tf32", *_PRECISIONS:
        getters[path] = functools.partial(lambda path: getattr(*_owner(path)), path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {name: _read(getter) for name, getter in getters.items()}


def _memory_fraction() -> float | None:
    """The cap on the current GPU, if there is one. Setting it starts CUDA, and asking must not."""
    cuda = sys.modules["torch"].cuda
    fraction = _read(lambda: cuda.get_per_process_memory_fraction()) if cuda.is_initialized() else None
    return fraction if fraction and fraction < 1 else None


class TorchBackend(Backend):
    name = "torch"
    can_limit_memory = True

    def supports_gpu(self) -> bool:
        version = getattr(sys.modules.get("torch"), "version", None)
        return _is_cuda_build() if version is None else version.cuda is not None

    def preload(self, threads: int | None) -> Sequence[str]:
        # Naming NumPy, which torch imports, lets `gpupool.start`, called before either, match a later pool.
        return ("torch", "numpy.random") if importlib.util.find_spec("numpy") else ("torch",)

    def capture_settings(self) -> dict[str, Any]:
        from gpupool_torch.distributed import Membership

        return _settings() | {"memory_fraction": _memory_fraction(), "membership": Membership.capture()}

    def apply_settings(self, settings: dict[str, Any]) -> None:
        import torch

        # Only what differs: some setters import a great deal, and torch objects to mixing the TF32 interfaces.
        current = _settings()
        for name, value in settings.items():
            if value is None or value == current.get(name):
                continue
            if name == "memory_fraction":
                self.limit_memory(value)  # ``gpu_memory=`` is applied later, and so wins
            elif name == "membership":
                value.apply_if_stock_worker()
            elif name == "dtype":
                torch.set_default_dtype(value)
            elif name == "matmul":
                torch.set_float32_matmul_precision(value)
            elif name == "deterministic":
                torch.use_deterministic_algorithms(value[0], warn_only=value[1])
            else:
                setattr(*_owner(name), value)
            current = _settings()

    def current_gpu(self) -> int | None:
        import torch

        return torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def select_gpu(self, index: int) -> None:
        import torch

        _when_cuda_starts(lambda: torch.cuda.set_device(index))

    def limit_threads(self, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)

    def limit_memory(self, fraction: float) -> None:
        import torch

        def limit() -> None:
            for index in range(torch.cuda.device_count()):
                torch.cuda.set_per_process_memory_fraction(fraction, index)

        _when_cuda_starts(limit)

    def start(self, index: int) -> None:
        import torch

        torch.cuda.set_device(index)
        torch.cuda.synchronize()

    def seed(self, seed: int) -> None:
        import torch

        # torch.manual_seed also records a stack trace for each kind of accelerator, which is slow.
        torch.default_generator.manual_seed(seed)
        if self.supports_gpu():
            torch.cuda.manual_seed_all(seed)

    def check_health(self) -> None:
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            private = _module("private")
            for index in range(len(cuda.default_generators)):
                if private.has_cuda_context(index):
                    private.synchronize(index)

    def is_out_of_memory(self, error: BaseException) -> bool:
        import torch

        signs = "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED"
        return isinstance(error, torch.cuda.OutOfMemoryError) or (
            isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
        )

    def release_memory(self) -> None:
        import torch

        torch.cuda.empty_cache()

    def device(self, index: int | None) -> Any:
        import torch

        return torch.device("cpu") if index is None else torch.device("cuda", index)

    def is_array(self, cls: type) -> bool:
        return issubclass(cls, getattr(sys.modules["torch"], "Tensor", ()))

    def to_host(self, array: Any) -> tuple[str, tuple[int, ...], memoryview | bytes] | None:
        return _module("batches").to_host(array)  # type: ignore[no-any-return]

    def from_host(
        self, dtype: str, shape: tuple[int, ...], fill: Callable[[memoryview], object], gpu: int | None
    ) -> Any:
        return _module("batches").from_host(dtype, shape, fill, gpu)

    def prepare_model(self, func: Any, gpu: int | None) -> Any:
        return _module("batches").prepare_model(func, self.device(gpu))

    def inference(self) -> Any:
        return sys.modules["torch"].no_grad()  # under inference_mode, `func` could not turn gradients back on

    def reduces(self, cls: type) -> bool:
        torch = sys.modules["torch"]
        if cls.__name__.startswith("Parametrized") and "__getstate__" in vars(cls):
            return issubclass(cls, torch.nn.Module)
        return hasattr(torch, "Tensor") and issubclass(
            cls, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage, torch.Generator)
        )

    def reduce(self, obj: Any, transfer: Transfer) -> Any:
        if isinstance(obj, sys.modules["torch"].nn.Module):
            return _module("parametrized").reduce(obj)
        return _module("tensors").reduce(obj, transfer)


@functools.cache
def _module(name: str) -> Any:
    """These modules import torch, and an import statement for each tensor would take a microsecond."""
    return importlib.import_module(f"{__name__}.{name}")


def _when_cuda_starts(action: Any) -> None:
    _module("private").when_cuda_starts(action)  # a worker that never asks for CUDA must not get a context
