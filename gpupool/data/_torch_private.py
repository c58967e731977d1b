"""The private parts of torch that its own loader is made of. Using them is how ours gives the same batches and draws.

The iterators in `_torch_iterators.py` also derive from torch's private ones, and use their attributes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils.data import _utils, dataloader

collate = _utils.collate
"""The module of `default_collate` and its table of rules, which users are invited to extend."""
pin_memory: Any = _utils.pin_memory.pin_memory


def stream_batcher(
    batch_size: int | None, collate_fn: Any, drop_last: bool, after_each: Callable[[], object] = int
) -> Callable[[Any], Iterator[Any]]:
    """A function that gives an iterable dataset's batches. They go on after an error, as the stock loader's do."""

    def take(samples: Iterator[Any]) -> Any:
        sample = next(samples)
        after_each()
        return sample

    def batches(dataset: Any) -> Iterator[Any]:
        fetcher = _utils.fetch._IterableDatasetFetcher(dataset, batch_size is not None, collate_fn, drop_last)
        # A generator would end at the first error, and a second `iter` may start the dataset again.
        fetcher.dataset_iter = map(take, itertools.repeat(fetcher.dataset_iter))
        return map(fetcher.fetch, itertools.repeat(range(batch_size or 1)))

    return batches


class WithoutIterating:
    """A loader as the stock iterators' constructors read it, except that they iterate only over `sampler`."""

    _dataset_kind = dataloader._DatasetKind.Map

    def __init__(self, loader: Any, sampler: Any) -> None:
        self._loader, self._index_sampler = loader, sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def rank() -> int:
    return int(dataloader._get_distributed_settings()[1])


def is_stream(loader: Any) -> bool:
    return bool(loader._dataset_kind == dataloader._DatasetKind.Iterable)


def is_batched(loader: Any) -> bool:
    return bool(loader._auto_collation)


def dataset_and_seeds(iterator: Any) -> tuple[Any, int, int | None]:
    """What a stock iterator gives its workers: the dataset, the base of their seeds, and a DataPipe's seed."""
    return iterator._dataset, iterator._base_seed, iterator._shared_seed


def with_sharding(initializer: Any, iterator: Any) -> Any:
    """A `worker_init_fn` that first gives the worker its share of a DataPipe."""
    return functools.partial(dataloader._sharding_worker_init_fn, initializer, iterator._world_size, iterator._rank)


def seed_numpy(base_seed: int, index: int) -> None:
    if _utils.HAS_NUMPY:
        import numpy

        numpy.random.seed(_utils.worker._generate_state(base_seed, index))


def set_worker_info(**fields: Any) -> None:
    """Set what `get_worker_info` returns."""
    _utils.worker._worker_info = _utils.worker.WorkerInfo(**fields)


def default_devices() -> list[torch.device]:
    """Those set by `set_default_device` or `with torch.device`, innermost last. The public getter starts CUDA."""
    return [mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]


def default_tensor_type_is_cuda() -> bool:
    return torch._C._get_default_device() == "cuda"
