"""What runs in a torch loader's worker. It seeds and calls the user's code in the order that torch's own does."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from gpupool import _identity
from gpupool._spawn.frameworks import Frameworks
from gpupool.data import _torch_collate, _torch_private
from gpupool.data._protocol import Beginning
from gpupool.data._torch_devices import DefaultDevice
from gpupool.data._worker import Exhausted, Source
from gpupool_torch.distributed import Membership


class TorchSource(Source):
    def __init__(self, loader: Any, iterator: Any, passed_epoch: int | None) -> None:
        dataset, self._base_seed, self._first_pipe_seed = _torch_private.dataset_and_seeds(iterator)
        super().__init__(dataset, passed_epoch)
        self.is_stream = _torch_private.is_stream(loader)
        self._batched, self._drop_last = _torch_private.is_batched(loader), loader.drop_last
        self._batch_size, self.lasts = loader.batch_size, loader.persistent_workers
        # A copy, because meeting a module's own object would have the dataset pickled a second time.
        self._collate, self._rules = loader.collate_fn, dict(_torch_private.collate.default_collate_fn_map)
        self._initializer = loader.worker_init_fn
        if isinstance(self.dataset, (IterDataPipe, MapDataPipe)):
            self._initializer = _torch_private.with_sharding(self._initializer, iterator)
        self._default_device = DefaultDevice.capture()
        self._grad_enabled = torch.is_grad_enabled()

    def names(self) -> dict[str, object]:
        functions = {"collate_fn": self._collate, "worker_init_fn": self._initializer}
        return {**super().names(), **functions, "default_collate_fn_map": self._rules}

    def hooks(self) -> list[Callable[[], object]]:
        membership = Membership.capture()
        return [membership.apply] if membership else []

    def start(self, frameworks: Frameworks, restarts: int) -> None:
        index, count = _identity.this.index, _identity.this.count
        self._frameworks = frameworks
        seed = self._seed(self._base_seed + restarts * count)  # a replacement must not repeat earlier draws
        self._default_device.apply()
        torch.set_grad_enabled(self._grad_enabled)
        _torch_collate.adopt_rules(self._rules)
        if self._collate is torch.utils.data.default_collate:
            self._collate = _torch_collate.default_collate
        self._seed_pipe(self._first_pipe_seed)
        _torch_private.set_worker_info(id=index, num_workers=count, seed=seed, dataset=self.dataset)
        if self._initializer is not None:
            self._initializer(index)

    def _seed(self, base_seed: int) -> int:
        index = _identity.this.index
        seed = base_seed + index
        self._frameworks.seed(seed)  # for those that torch knows nothing of
        random.seed(seed)
        torch.manual_seed(seed)
        _torch_private.seed_numpy(base_seed, index)
        return seed

    def _seed_pipe(self, seed: int | None) -> None:
        if seed is not None:
            self.dataset = graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))

    def begin_epoch(self, beginning: Beginning, batch: Any = None) -> None:
        self._seed_pipe(beginning.pipe_seed)
        if self.is_stream and beginning.base_seed is not None:  # other datasets are seeded for each batch
            this, seed = _identity.this, self._seed(beginning.base_seed)
            _torch_private.set_worker_info(id=this.index, num_workers=this.count, seed=seed, dataset=self.dataset)
        if self.is_stream:
            batch = _torch_private.stream_batcher(self._batch_size, self._collate, self._drop_last, self.exit_if_forked)
        super().begin_epoch(beginning, batch)

    def load(self, indexes: Any) -> object:
        if self.state and self.state.stream:
            try:
                return next(self.state.stream)
            except StopIteration:
                raise Exhausted from None
        if not self._batched:
            return self._collate(self.sample(indexes))
        get_many = getattr(self.dataset, "__getitems__", None)
        if not get_many or _is_plain_subset(self.dataset):
            return self._collate(self.samples(indexes))
        return self._collate(get_many(indexes))


def _is_plain_subset(dataset: Any) -> bool:
    """A Subset's `__getitems__` then only loops, and would hide which sample failed."""
    if type(dataset) is not torch.utils.data.Subset:
        return False
    return not getattr(dataset.dataset, "__getitems__", None) or _is_plain_subset(dataset.dataset)
