"""The names of `multiprocessing.pool`."""

from multiprocessing.pool import MaybeEncodingError, RemoteTraceback, ThreadPool  # type: ignore[attr-defined]

from gpupool._api.pool import Pool
from gpupool._api.results import AsyncResult, IMapIterator, MapResult

ApplyResult = AsyncResult

__all__ = [
    "ApplyResult",
    "AsyncResult",
    "IMapIterator",
    "MapResult",
    "MaybeEncodingError",
    "Pool",
    "RemoteTraceback",
    "ThreadPool",
]
