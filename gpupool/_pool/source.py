"""What the driver needs from its workers, on this machine or on a cluster."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from gpupool._errors import WorkerDiedError, WorkerStartError
from gpupool._pool.direct_call import LentWorker
from gpupool._pool.protocol import Report
from gpupool._script.state import ScriptState
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.definitions import Definition
from gpupool._workers.group import StartFailure

Probe = Callable[[float], tuple[int | None, str]]
"""For any thread: given a deadline, it waits for a worker's resident memory and stack. Either may be missing."""


class Events(Protocol):
    """What a source reports, only from within `WorkerSource.wait` and `take_back`."""

    def on_ready(self, slot: int) -> None: ...

    def on_results(self, slot: int, report: Report) -> None:
        """Outcomes from the journal may be repeats."""

    def on_inspected(self, slot: int, claimed: int) -> None: ...

    def on_exit(self, slot: int, claimed: int, death: WorkerDiedError, timed_out: bool) -> None: ...

    def on_start_failure(self, failure: StartFailure) -> None: ...


class ClusterEvents(Events, Protocol):
    """What else can happen when the workers are on other machines."""

    def on_placed(self, slot: int, device: Hashable, *, found_room: bool) -> None:
        """A starting worker has been given `device`, or must wait for room."""

    def on_lost(self, slot: int, death: WorkerDiedError) -> None:
        """The worker has gone, and there is no telling which of its tasks it had started."""

    def on_cannot_start(self, slot: int, error: WorkerStartError, *, is_replacement: bool) -> None: ...

    def on_worker_missing(self, error: WorkerStartError) -> None:
        """Some slot has no worker in sight, so a call that needs every worker must fail."""


class WorkerSource(Protocol):
    """Of the methods, only `wake` and `prepare_call` may be used from a thread other than the driver's."""

    devices: Sequence[Hashable]
    """For each slot, a name for its GPUs. Slots that share GPUs have equal names."""

    batch_seconds: float
    """How long a batch should take, to be worth its messages."""

    is_local: bool
    """If not, nothing that it is given holds a descriptor or a segment, and packing a Lock is an error."""

    script_state: ScriptState
    """What every worker takes from the script as it starts."""

    wake: Callable[[], object]
    """Ends `wait`. It is C code (see `inbox`)."""

    prepare_call: Callable[[], bool]
    """Called on the user's thread as a call is submitted, to note the state of its logging."""

    def open(self, body: Pickled, replays: Sequence[Pickled], events: ClusterEvents) -> None:
        """Each worker runs `body`, and then whatever `replays` holds when it is launched."""

    def wait(self, timeout: float | None) -> None:
        """Wait for an event, a `wake` or the timeout, and report what there is."""

    def launch(self, slot: int) -> None:
        """Raises WorkerStartError, or returns at once."""

    def send(self, slot: int, work: tuple[Any, ...], definitions: Sequence[Definition]) -> None:
        """Send the fields of a `protocol.Work`, after whichever of its definitions the worker lacks."""

    def forget(self, definitions: Sequence[tuple[int, bool]]) -> None:
        """Tell the workers that hold these definitions to drop them (see `DefinitionCache.forget`)."""

    def lend(self, slot: int, next_number: int) -> LentWorker | None:
        """Stop watching an idle worker, so that callers can use it directly; or return None if they cannot."""

    def take_back(self, lent: LentWorker) -> None:
        """Watch the worker again, and report what its caller had read."""

    def revoke(self, slot: int, below: int) -> None: ...
    def inspect(self, slot: int) -> None: ...
    def retire(self, slot: int) -> None: ...
    def kill(self, slot: int) -> None: ...

    def where(self, slot: int) -> dict[str, Any]:
        """The attributes by which an error names the slot's worker."""

    def probe(self, slot: int, with_stack: bool) -> Probe | None:
        """Begin to look at the slot's worker, if it has one yet, without waiting."""

    def close(self) -> None:
        """Kill every worker, wait for that with a deadline, and release everything."""
