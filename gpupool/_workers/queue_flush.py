"""Before workers are killed: letting them write what their finished tasks have put in queues.

A thread does that writing, and may still be at it when the task's result has reached the parent.
"""

from __future__ import annotations

import contextlib
import select
import time
from collections.abc import Mapping

from gpupool._ipc.channel import Channel, Kind
from gpupool._workers.progress_page import CLOSING, DEADLINE, EVERY_TASK, FEEDS_QUEUE, REVOKED, ProgressPage

_SECONDS = 0.5  # a worker whose queue is full never finishes
_BUSY_SECONDS = 0.02  # one in a task cannot answer, and must not go on with it for long


def flush_queues(pages: Mapping[Channel, ProgressPage]) -> None:
    writers = {c.fileno(): (c, page.words) for c, page in pages.items() if page.words[FEEDS_QUEUE] and not c.closed}
    if not writers:
        return
    for page in pages.values():
        page.words[REVOKED] = EVERY_TASK
    hang_ups = select.poll()
    for channel, _ in writers.values():
        hang_ups.register(channel, 0)
        with contextlib.suppress(OSError):
            channel.send(Kind.FLUSH_QUEUES, block=False)
    began = time.monotonic()
    while writers and (waited := time.monotonic() - began) < _SECONDS:
        ended = dict(hang_ups.poll(1))
        for fd, (_, words) in list(writers.items()):
            is_busy = words[DEADLINE] >= 0 and not words[CLOSING]
            if fd in ended or not words[FEEDS_QUEUE] or (is_busy and waited > _BUSY_SECONDS):
                hang_ups.unregister(fd)
                del writers[fd]
