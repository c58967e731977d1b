"""gpupool's backend for JAX. JAX has no global generator, so there is nothing to seed."""

from __future__ import annotations

import functools
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from gpupool import Backend, DeviceError, Transfer

# Not jax_platforms: a parent that keeps itself on the CPU does so to leave the GPU to its workers.
_SETTINGS = (
    *("jax_enable_x64", "jax_default_matmul_precision", "jax_numpy_rank_promotion", "jax_numpy_dtype_promotion"),
    *("jax_default_prng_impl", "jax_threefry_partitionable", "jax_debug_nans", "jax_debug_infs", "jax_disable_jit"),
    "jax_compilation_cache_dir",
)
_SHARE_OF_ONE_PROCESS = 0.75  # what JAX takes when left alone


@functools.cache
def _has_cuda_plugin() -> bool:
    spec = importlib.util.find_spec("jax_plugins")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return any("cuda" in plugin.name for plugin in pkgutil.iter_modules(folders))


class JaxBackend(Backend):
    name = "jax"
    can_limit_memory = True

    def supports_gpu(self) -> bool:
        return _has_cuda_plugin()

    def environment(self, *, workers_on_gpu: int, memory_fraction: float | None) -> Mapping[str, str]:
        # A worker takes its share only as it needs it, since the parent or a second framework may want some.
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if not os.environ.get("XLA_CLIENT_MEM_FRACTION"):  # JAX refuses to start if both spellings are set
            share = memory_fraction or _SHARE_OF_ONE_PROCESS / workers_on_gpu
            variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.6f}"
        return variables

    def capture_settings(self) -> dict[str, Any]:
        import jax

        values = jax.config.values
        return {name: values[name] for name in _SETTINGS if name in values}

    def apply_settings(self, settings: dict[str, Any]) -> None:
        import jax

        current = jax.config.values
        for name, value in settings.items():
            if value != current[name]:
                jax.config.update(name, value)

    def current_gpu(self) -> int | None:
        import jax

        device = jax.config.values["jax_default_device"]
        return int(device.local_hardware_id) if getattr(device, "platform", None) == "gpu" else None

    def limit_threads(self, threads: int) -> None:
        os.environ.setdefault("PJRT_NPROC", str(threads))  # XLA sizes its pools by it, on the first operation

    def start(self, index: int) -> None:
        import jax

        device = self.device(index)
        if device.platform != "gpu":
            raise DeviceError(
                f"JAX cannot use this worker's GPU (JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS', '')!r}). Pass "
                "environ={'JAX_PLATFORMS': 'cuda,cpu'} to make it try and say why not, or pass devices='cpu'."
            )
        if index:
            jax.config.update("jax_default_device", device)

    def check_health(self) -> None:
        if not sys.modules["jax._src.xla_bridge"].backends_are_initialized():  # asking must not start CUDA
            return
        from gpupool_jax import arrays

        try:
            arrays.touch_gpus()
        except Exception as error:
            if not self.is_out_of_memory(error):
                raise

    def is_out_of_memory(self, error: BaseException) -> bool:
        # JAX raises it as a runtime error of its own or as a ValueError, depending on where it happened.
        signs = "RESOURCE_EXHAUSTED", "CUDA_ERROR_OUT_OF_MEMORY"
        return isinstance(error, (RuntimeError, ValueError)) and any(sign in str(error) for sign in signs)

    def device(self, index: int | None) -> Any:
        from gpupool_jax import arrays

        return arrays.device_at(index)

    def is_array(self, cls: type) -> bool:
        return cls.__module__.startswith(("jax.", "jaxlib")) and cls.__name__ in ("ArrayImpl", "PRNGKeyArray")

    def to_host(self, array: Any) -> tuple[str, tuple[int, ...], memoryview | bytes] | None:
        from gpupool_jax import batches

        return batches.to_host(array)

    def from_host(
        self, dtype: str, shape: tuple[int, ...], fill: Callable[[memoryview], object], gpu: int | None
    ) -> Any:
        from gpupool_jax import batches

        return batches.from_host(dtype, shape, fill, gpu)

    def prepare_model(self, func: Any, gpu: int | None) -> Any:
        from gpupool_jax import models

        return models.prepare(func, self.device(gpu))

    def padded_size(self, size: int, largest: int) -> int:
        return min(1 << (size - 1).bit_length(), largest)

    def reduces(self, cls: type) -> bool:
        # Not tracers, nor arrays of keys, which pickle by way of the plain array inside them.
        return cls.__module__.startswith("jaxlib") and cls.__name__ in ("ArrayImpl", "Device")

    def reduce(self, obj: Any, transfer: Transfer) -> Any:
        from gpupool_jax import arrays

        return arrays.reduce(obj)
