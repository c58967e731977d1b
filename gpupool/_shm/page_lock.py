"""Page-locking borrowed segments, so that a GPU can copy from them while the process goes on.

The driver holds on to the pages, and not to the addresses. So a segment is unlocked before its mapping is changed or
removed (`leases._forget` sees to it), and only after the copies from it have finished. The driver is called
directly because a failure in CUDA's runtime would come out of the framework's next kernel launch.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p

from gpupool._devices.driver import LIBRARY, error_message
from gpupool._errors import warn_once
from gpupool._shm import leases

_PORTABLE = 1  # locked for every context
_MOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4

lock = threading.RLock()
"""Held from `Locker.lock` until the copy has been queued, so that no other thread unlocks in between."""
_locked: dict[leases.Borrowed, set[Locker]] = {}
"""Those who copy from each locked segment. Being here keeps a segment mapped."""


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)


def _check(code: int) -> None:
    if code:
        raise OSError(error_message(_driver(), code))


def locked_bytes() -> int:
    return sum(len(segment.view) for segment in list(_locked))


class Locker:
    """Locks segments for the copies of one stream, in the primary context of GPU `index`."""

    def __init__(self, index: int, stream: int) -> None:
        self._index, self._stream = index, stream
        self._refused: float = float("inf")
        """The least total at which locking has failed. It is not tried again at that size."""

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[ctypes.CDLL]:
        driver, context = _driver(), c_void_p()
        _check(driver.cuDevicePrimaryCtxRetain(byref(context), self._index))
        try:
            _check(driver.cuCtxPushCurrent_v2(context))
            try:
                yield driver
            finally:
                driver.cuCtxPopCurrent_v2(byref(context))
        finally:
            driver.cuDevicePrimaryCtxRelease_v2(self._index)

    def lock(self, address: int) -> leases.Borrowed | None:
        """Lock the segment that has this address, and return it. None if there is none, or it cannot be locked."""
        segment = leases.cached_at(address)
        if segment is None:
            return None
        if segment not in _locked:
            total = locked_bytes() + len(segment.view)
            if total >= self._refused:
                return None
            try:
                if total > _MOST_BYTES:
                    raise OSError("a quarter of this machine's memory is locked already")
                self._register(segment)
            except OSError as error:
                if self._refused == float("inf"):
                    warn_once(
                        f"batches cannot be page-locked ({error}), so to_device= copies them more slowly. "
                        "Fewer workers or a lower prefetch need less locked memory."
                    )
                self._refused = total
                return None
            if leases.cached_at(address) is not segment:  # another thread has let go of it meanwhile
                unlock(segment)
                return None
        _locked[segment].add(self)
        return segment

    def _register(self, segment: leases.Borrowed) -> None:
        # Noted first, so that a Ctrl-C cannot leave a segment locked with no record of it.
        _locked[segment], segment.unlock = {self}, unlock
        try:
            with self._in_context() as driver:
                _check(driver.cuMemHostRegister_v2(c_void_p(segment.address), c_size_t(len(segment.view)), _PORTABLE))
        except OSError:
            del _locked[segment]
            raise


def unlock(segment: leases.Borrowed) -> None:
    with lock:
        lockers = list(_locked.get(segment, ()))
        for locker in lockers:
            with contextlib.suppress(OSError), locker._in_context() as driver:  # a spoiled context copies no more
                driver.cuStreamSynchronize(c_void_p(locker._stream))
                if locker is lockers[-1]:
                    driver.cuMemHostUnregister(c_void_p(segment.address))
        _locked.pop(segment, None)


def unlock_idle() -> None:
    """Unlock the segments that hold no batch. Those that are used again are locked again."""
    for segment in list(_locked):
        if not segment.is_leased():
            unlock(segment)


def _after_fork() -> None:
    global lock
    lock = threading.RLock()
    _locked.clear()


os.register_at_fork(after_in_child=_after_fork)
