"""In a replica: the user's function, the making of its batches, and its replacement by `update`."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from gpupool import _identity
from gpupool._devices import inventory
from gpupool._serialize import importer
from gpupool._serialize.bundles import Bundle
from gpupool._service import layouts
from gpupool._service.backlog import Request
from gpupool._spawn.runtime import Runtime

Fingerprint = tuple[dict[str, str], list[str]]
"""Digests by name, and the names of what they do not cover."""


class _Version:
    """A `func` with the script's globals as they were when it was sent."""

    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self._cache, self._runtime, self._keys = importer.DefinitionCache(), runtime, bundle.ids_by_key().keys()
        self._globals = bundle._replace(packed=pickle.dumps(None), packed_definitions=[])
        self.func = bundle.open(self._cache)
        self.fingerprint: Fingerprint | None = None

    def bind(self) -> None:
        """The globals that only `collate` and the initializer name are as they were when the service was made."""
        others = self._runtime.body_definitions
        self._runtime.cache.bind([number for key, number in others.items() if key not in self._keys])
        self._globals.open(self._cache)
        importer.pinned = self._keys | others.keys()  # an item of the script's class brings its caller's versions


class Model:
    def __init__(
        self, runtime: Runtime, bundle: Bundle, collate: Callable[[list[Any]], Any] | None, serializer: str
    ) -> None:
        self._runtime, self._backend, self._collate = runtime, _identity.this.backend, collate
        has_gpu = self._backend is not None and bool(inventory.visible()) and self._backend.supports_gpu()
        self.gpu = _identity.this.current_gpu if has_gpu else None
        self._flattener = layouts.Flattener(serializer, "result", for_stacking=False)
        self._current = self._load(bundle)
        self._current.bind()
        self._proposed: _Version | None = None

    def _load(self, bundle: Bundle) -> _Version:
        version = _Version(bundle, self._runtime)
        if self._backend:
            version.func = self._backend.prepare_model(version.func, self.gpu)
        return version

    def prepare(self, bundle: Bundle) -> None:
        """Load a new `func`, and go on with the old one until every replica has managed that."""
        try:
            self._proposed = self._load(bundle)
        finally:
            self._current.bind()

    def decide(self, adopts: bool) -> None:
        proposed, self._proposed = self._proposed, None
        if adopts and proposed:
            proposed.bind()
            self._current = proposed

    def fingerprint(self, initialize: object) -> Fingerprint:
        """It is taken once for each version, and only if a checkpoint asks, since hashing a model takes time."""
        from gpupool._pool.checkpoint import fingerprint

        version = self._current
        if version.fingerprint is None:
            taken = fingerprint.Fingerprint({"func": version.func, "collate": self._collate, "initializer": initialize})
            version.fingerprint = taken.pieces, taken.uncovered + taken.lookups
        return version.fingerprint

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
