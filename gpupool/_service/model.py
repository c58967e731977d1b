"""In a replica: the user's function, the making of its batches, and its replacement by `update`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from gpupool import _identity
from gpupool._devices import inventory
from gpupool._serialize.bundles import Bundle
from gpupool._serialize.payload import unpack
from gpupool._service import layouts
from gpupool._service.backlog import Request
from gpupool._service.versions import Version, Versions
from gpupool._spawn.runtime import Runtime

Fingerprint = tuple[dict[str, str], list[str]]
"""Digests by name, and the names of what they do not cover."""


@dataclasses.dataclass
class _Loaded:
    version: Version
    func: Callable[[Any], Any]
    fingerprint: Fingerprint | None = None


class Model:
    def __init__(
        self, runtime: Runtime, bundle: Bundle, collate: Callable[[list[Any]], Any] | None, serializer: str
    ) -> None:
        self._versions, self._backend, self._collate = Versions(runtime), _identity.this.backend, collate
        has_gpu = self._backend is not None and bool(inventory.visible()) and self._backend.supports_gpu()
        self.gpu = _identity.this.current_gpu if has_gpu else None
        self._flattener = layouts.Flattener(serializer, "result", for_stacking=False)
        self._current = self._load(bundle)
        self._proposed: _Loaded | None = None

    def _load(self, bundle: Bundle) -> _Loaded:
        version = self._versions.add(bundle)
        self._versions.bind(version)
        func = unpack(bundle.packed)
        return _Loaded(version, self._backend.prepare_model(func, self.gpu) if self._backend else func)

    def prepare(self, bundle: Bundle) -> None:
        """Load a new `func`, and go on with the old one until every replica has managed that."""
        try:
            self._proposed = self._load(bundle)
        finally:
            self._versions.bind(self._current.version)

    def decide(self, adopts: bool) -> None:
        proposed, self._proposed = self._proposed, None
        if adopts and proposed:
            self._versions.bind(proposed.version)
            self._current = proposed
        self._versions.drop_others()

    def fingerprint(self, initialize: object) -> Fingerprint:
        """It is taken once for each version, and only if a checkpoint asks, since hashing a model takes time."""
        from gpupool._pool.checkpoint import fingerprint

        loaded = self._current
        if loaded.fingerprint is None:
            taken = fingerprint.Fingerprint({"func": loaded.func, "collate": self._collate, "initializer": initialize})
            loaded.fingerprint = taken.pieces, taken.uncovered + taken.lookups
        return loaded.fingerprint

    def make_batch(self, requests: list[Request], largest: int) -> tuple[Any, int]:
        """The argument for `func`, and its length. Padding repeats the last item, which is sure to be valid input."""
        backend = self._backend
        length = backend.padded_size(len(requests), largest) if backend else len(requests)
        if length > len(requests):
            requests = requests + requests[-1:] * (length - len(requests))
        if self._collate is None:
            reader = layouts.Reader([request.item for request in requests], backend, self.gpu)
            return reader.read(requests[0].layout, stacked=True), len(requests)
        items = [layouts.Reader([r.item]).read(r.layout, stacked=False) for r in requests]
        batch = self._collate(items)
        return layouts.to_backend(batch, backend, self.gpu) if backend else batch, len(requests)

    def run(self, batch: Any) -> Any:
        if self._backend is None:
            return self._current.func(batch)
        with self._backend.inference():
            return self._current.func(batch)

    def split(self, result: Any, length: int) -> list[layouts.Flat]:
        return self._flattener.split(result, length)
