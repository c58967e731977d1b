"""A failure costs one task."""

import concurrent.futures.process
import dataclasses
import multiprocessing.pool
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import types

import faults
import psutil
import pytest
from helpers import is_running, note, notes, wait_until

import gpupool


@pytest.fixture
def pool():
    with gpupool.Pool(2) as pool:
        yield pool


@pytest.mark.parametrize("stage", ["load", "run", "pickle"])
@pytest.mark.parametrize("how", faults.DEATHS)
def test_a_death_at_any_stage_costs_its_task_alone(pool, tmp_path, how, stage):
    def task(x):
        note(tmp_path / "ran", x)
        if x == 700:
            return faults.die(how) if stage == "run" else faults.DiesWhenPickled(how)
        return x

    items = list(range(1000))
    if stage == "load":
        items[700] = faults.DiesWhenLoaded(how)
    results = pool.map(task, items, return_exceptions=True)
    error = results.pop(700)
    assert results == [*range(700), *range(701, 1000)]
    assert len(ran := notes(tmp_path / "ran")) == len(set(ran))
    assert isinstance(error, gpupool.WorkerDiedError)
    assert isinstance(error, concurrent.futures.process.BrokenProcessPool)
    assert (error.exitcode, error.task_index) == (faults.DEATHS[how][1], 700)
    assert f"task 700, worker {error.worker}, pid {error.pid}" in str(error)
    assert ("faults.py" in error.stack) == (how in ("segfault", "abort"))
    assert ("out of memory" in str(error)) == (how == "sigkill")


def test_a_plain_map_names_the_item_that_died(pool):
    with pytest.raises(gpupool.WorkerDiedError) as caught:
        pool.map(lambda x: faults.die("exit") if x == 77_777 else x, range(100_000))
    assert caught.value.task_index == 77_777


@pytest.mark.parametrize("result", [lambda x: x, str, lambda x: [x] * 40, lambda x: "x" * 1000])
def test_results_that_were_not_sent_yet_survive_a_death(result):
    with gpupool.Pool(1) as pool:
        task = lambda x: faults.die("sigkill") if x % 2500 == 2499 else result(x)  # noqa: E731
        results = list(pool.imap(task, range(10_000), return_exceptions=True))
    assert [x for x, got in enumerate(results) if got != result(x)] == [2499, 4999, 7499, 9999]


def test_a_death_halfway_through_a_large_result(pool):
    with pytest.raises(gpupool.WorkerDiedError):
        pool.apply(faults.die_while_replying, (200_000_000,))
    assert pool.map(abs, [-1, -2]) == [1, 2]


def test_apply_survives_deaths_output_and_slow_tasks_on_its_short_cut(pool, capsys):
    for awkward in faults.DEATHS["exit"][0], lambda: time.sleep(0.05), lambda: 1 / 0, lambda: bytes(1 << 20):
        assert [pool.apply(abs, (-i,)) for i in range(50)] == list(range(50))
        for _ in range(3):
            try:
                assert pool.apply(awkward) in (None, bytes(1 << 20))
            except (gpupool.WorkerDiedError, ZeroDivisionError):
                pool.apply(abs, (1,))
    assert pool.broadcast(abs, (-1,)) == [1, 1]


def test_the_replacement_has_the_same_place_and_runs_the_initializer(eight_gpus, tmp_path):
    with gpupool.Pool(2, note, (tmp_path / "started", "x"), devices=[3, 6]) as pool:
        before = pool.broadcast(lambda: (gpupool.current_worker(), os.getpid()))
        with pytest.raises(gpupool.WorkerDiedError, match=r"GPU [36]") as caught:
            pool.apply(faults.die, ("abort",))
        after = pool.broadcast(lambda: (gpupool.current_worker(), os.getpid()))
    assert [worker for worker, _ in before] == [worker for worker, _ in after]
    assert [old != new for old, new in zip(before, after, strict=True)] == [i == caught.value.worker for i in (0, 1)]
    assert len(notes(tmp_path / "started")) == 3


def test_sys_exit_fails_the_task_and_not_the_parent(pool):
    with pytest.raises(gpupool.WorkerDiedError) as caught:
        pool.apply(sys.exit, (3,))
    assert caught.value.exitcode == 3
    assert pool.apply(abs, (-1,)) == 1


def test_killing_an_idle_worker_costs_nothing():
    with gpupool.Pool(1) as pool:
        for _ in range(10):
            pid = pool.apply(os.getpid)
            os.kill(pid, signal.SIGKILL)
            assert wait_until(lambda: not is_running(pid))  # noqa: B023


@pytest.mark.parametrize("preload", [[], ["json"]])
def test_killing_the_forkserver_costs_only_the_running_tasks(tmp_path, preload):
    with gpupool.Pool(2, preload=preload) as pool:
        server = pool.apply(os.getppid)
        task = lambda x: x if x > 1 else (note(tmp_path / "running", x), time.sleep(100))  # noqa: E731
        pending = pool.map_async(task, range(50), return_exceptions=True)
        assert wait_until(lambda: len(notes(tmp_path / "running")) == 2)
        os.kill(server, signal.SIGKILL)
        results = pending.get(60)
    assert results[2:] == list(range(2, 50))
    assert all("forkserver was killed" in str(error) for error in results[:2])


@pytest.mark.parametrize("how", ["raise", *faults.DEATHS])
def test_a_failing_start_stops_the_pool_without_a_respawn_loop(tmp_path, how):
    def initializer():
        note(tmp_path / "tries", "x")
        raise KeyError("no model") if how == "raise" else faults.die(how)

    with gpupool.Pool(1, initializer) as pool:
        errors = []
        waiting = pool.apply_async(abs, (1,), error_callback=errors.append)
        later = (lambda: pool.apply(abs, (1,)), lambda: list(pool.imap(abs, [1])), lambda: pool.broadcast(int))
        for call in waiting.get, *later, lambda: pool.apply_async(abs, (1,)).get(30):
            with pytest.raises(gpupool.WorkerStartError) as caught:
                call()
            assert isinstance(caught.value.__cause__, KeyError if how == "raise" else gpupool.WorkerDiedError)
    assert len(errors) == 1
    assert len(notes(tmp_path / "tries")) == (3 if how == "sigkill" else 1)


@pytest.mark.parametrize(("source", "cause"), [("1 / 0", ZeroDivisionError), ("import os; os.abort()", gpupool.Error)])
def test_a_failing_preload_is_reported_with_its_cause(tmp_path, monkeypatch, source, cause):
    (tmp_path / "broken_preload.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with gpupool.Pool(1, preload="broken_preload") as pool, pytest.raises(gpupool.WorkerStartError) as caught:
        pool.apply(abs, (1,))
    assert isinstance(caught.value.__cause__, cause)


def test_what_cannot_be_pickled_fails_its_task_with_the_path(pool):
    bad = types.SimpleNamespace(size=1, transform=types.SimpleNamespace(lock=threading.Lock()))
    bad.transform.owner = bad

    def work(dataset):
        return dataset

    first, error, last = pool.map(work, [1, bad, 3], return_exceptions=True)
    assert (first, last, error.path, error.task_index) == (1, 3, "dataset.transform.lock", 1)
    assert all(isinstance(error, kind) for kind in (gpupool.SerializationError, pickle.PicklingError, TypeError))
    assert pickle.loads(pickle.dumps(error)).path == error.path
    with pytest.raises(gpupool.SerializationError, match=r"dataset\['x'\]\.transform\.lock"):
        pool.apply_async(work, kwds={"dataset": {"x": bad}}).get(30)
    with pytest.raises(gpupool.SerializationError, match=r"bad\.transform\.lock"):
        pool.map(lambda _: bad, [1])
    with pytest.raises(multiprocessing.pool.MaybeEncodingError, match=r"result\[1\]"):
        pool.apply(lambda: [0, threading.Lock()])


def test_what_cannot_be_loaded_fails_its_task(pool):
    def fail():
        raise ValueError(faults.FailsToLoad())

    bad = faults.FailsToLoad()
    calls = {
        "argument": (id, (bad,)),
        "result": (faults.FailsToLoad,),
        "exception": (fail,),
        "function": (lambda: bad,),
    }
    for what, call in calls.items():
        with pytest.raises(gpupool.SerializationError, match=f"{what}.* could not be loaded"):
            pool.apply(*call)
    assert pool.apply(abs, (-1,)) == 1


def test_an_exception_that_cannot_be_pickled_still_tells_what_happened(pool):
    def fail():
        error = KeyError("the real problem")
        error.lock = threading.Lock()
        raise error

    with pytest.raises(gpupool.SerializationError, match=r"(?s)exception\.lock.*the real problem") as caught:
        pool.apply(fail)
    assert "raise error" in str(caught.value.__cause__)


def test_unusual_exceptions_keep_their_type_attributes_and_notes(pool):
    class Refused(OSError):
        def __init__(self, host, *, tries):
            super().__init__(111, f"{host} refused")
            self.tries = tries

    class Prefixed(Exception):
        __slots__ = ("code",)

        def __init__(self, code):
            super().__init__(f"error {code}")
            self.code = code

    @dataclasses.dataclass
    class Record(Exception):
        row: int

    def fail(make):
        error = make()
        error.__notes__ = ["while testing"]
        raise error

    makers = [lambda: Refused("db", tries=3), lambda: Prefixed(7), lambda: Record(row=4)]
    refused, prefixed, record = errors = pool.map(fail, makers, return_exceptions=True)
    assert [type(error) for error in errors] == [Refused, Prefixed, Record]
    assert (refused.errno, refused.strerror, refused.tries) == (111, "db refused", 3)
    assert (str(prefixed), prefixed.code, record.row) == ("error 7", 7, 4)
    assert all(error.__notes__ == ["while testing"] for error in errors)


def test_an_exception_keeps_a_cause_of_its_own_and_both_tracebacks(pool):
    def fail():
        try:
            {}["inner"]
        except KeyError as error:
            raise ValueError("outer") from error

    with pytest.raises(ValueError, match="outer") as caught:
        pool.apply(fail)
    assert type(caught.value.__cause__) is KeyError
    text = "".join(traceback.format_exception(caught.value))
    assert '{}["inner"]' in text
    assert 'raise ValueError("outer") from error' in text


def test_a_timeout_reaches_into_c_code():
    with gpupool.Pool(1, task_timeout=0.3) as pool:
        with pytest.raises(gpupool.TaskTimeoutError) as caught:
            pool.apply(faults.hold_the_gil)
        assert not is_running(caught.value.pid)
        assert pool.apply(abs, (-1,)) == 1
        task = lambda x: faults.hold_the_gil() if x == 3000 else x  # noqa: E731
        results = pool.map(task, range(5000), return_exceptions=True)
    assert [x for x, result in enumerate(results) if result != x] == [3000]
    assert isinstance(caught.value, TimeoutError)
    assert not isinstance(caught.value, multiprocessing.TimeoutError)


def test_time_in_the_queue_and_in_start_up_does_not_count(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text("import time\ntime.sleep(1.2)\ndef nap(x): time.sleep(0.1)")
    monkeypatch.syspath_prepend(tmp_path)
    import slow_import

    with gpupool.Pool(1, time.sleep, (1.2,), task_timeout=1) as pool:
        assert pool.map(slow_import.nap, range(12)) == [None] * 12


def test_retries_are_counted_and_get_the_original_arguments(tmp_path):
    def task(data):
        note(tmp_path / "saw", data[0])
        data[0] = 99
        if len(notes(tmp_path / "saw")) == 1:
            time.sleep(100)
        faults.die("exit")

    with gpupool.Pool(1, retries=2, task_timeout=1) as pool:
        with pytest.raises(gpupool.WorkerDiedError):
            pool.apply(lambda buffer: task(memoryview(buffer)), (pickle.PickleBuffer(bytearray(1 << 20)),))
        with pytest.raises(ZeroDivisionError):
            pool.apply(lambda: (note(tmp_path / "ordinary", 1), 1 / 0))
    assert notes(tmp_path / "saw") == ["0"] * 3
    assert notes(tmp_path / "ordinary") == ["1"]


@pytest.mark.parametrize("fault", [lambda: 1 / 0, faults.DEATHS["exit"][0]])
def test_a_broadcast_raises_at_once_never_retries_and_replaces_those_still_in_it(tmp_path, fault):
    def call():
        note(tmp_path / "in", os.getpid())
        wait_until(lambda: len(notes(tmp_path / "in")) == 3)
        return [fault, lambda: time.sleep(1000), int][gpupool.current_worker().index]()

    with gpupool.Pool(3, retries=3) as pool:
        before = pool.broadcast(os.getpid)
        with pytest.raises((ZeroDivisionError, gpupool.WorkerDiedError)):
            pool.broadcast(call)
        assert pool.broadcast(os.getpid)[1] != before[1]
    assert len(notes(tmp_path / "in")) == 3


def test_replacements_replay_broadcasts_in_order_after_the_initializer():
    def log(word):
        os.environ["SEEN"] = os.environ.get("SEEN", "") + word

    with gpupool.Pool(2, log, ("i",), maxtasksperchild=1) as pool:
        pool.broadcast(log, ("a",), replay=True)
        pool.broadcast(log, ("x",))
        with pytest.raises(TypeError):
            pool.broadcast(log, (0,), replay=True)
        pool.broadcast(log, ("b",), replay=True)
        assert pool.map(lambda _: os.environ["SEEN"], range(8))[-1] == "iab"


def test_a_callback_may_raise_submit_and_wait(pool, capsys):
    inner = []
    pool.apply_async(abs, (1,), callback=lambda _: 1 / 0).wait(30)
    assert "ZeroDivisionError" in capsys.readouterr().err

    def submit_and_wait(x):
        inner.append(pool.apply(abs, (-x,)))
        inner.append(pool.apply_async(abs, (-7,), callback=inner.append).get(30))

    pool.apply_async(abs, (5,), callback=submit_and_wait).wait(30)
    assert inner == [5, 7, 7]
    stopping = pool.apply_async(lambda: 1 / 0, error_callback=lambda _: pool.terminate())
    stopping.wait(30)
    assert stopping.ready()


def test_one_pool_serves_many_threads(pool):
    def use(n):
        return [
            (pool.apply(pow, (n, i)), pool.apply_async(str, (i,)).get(60), pool.map(lambda x: x + n, range(i)))
            for i in range(40)
        ]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for n, results in enumerate(threads.map(use, range(8))):
            assert results == [(n**i, str(i), list(range(n, n + i))) for i in range(40)]


def test_a_stopped_worker_does_not_hold_up_terminate(pool):
    for pid in pool.broadcast(os.getpid):
        psutil.Process(pid).suspend()
    pending = pool.apply_async(len, (bytearray(1 << 20),))
    pool.terminate()
    with pytest.raises(gpupool.Error, match="terminated"):
        pending.get(30)


@pytest.mark.parametrize(
    ("call", "stage"),
    [
        ("pool.map(identity, [Item()], return_exceptions=True)", "__getstate__"),
        ("pool.apply(identity, [Item()])", "__getstate__"),
        ("service.map([Item()], return_exceptions=True)", "__getstate__"),
        ("service.map([Item()], return_exceptions=True)", "__setstate__"),
    ],
)
def test_a_signal_handlers_exception_is_not_blamed_on_an_item(script, call, stage):
    script(f"""
        import os, signal, gpupool, pytest
        PARENT, identity = os.getpid(), lambda value: value
        def alarm(signum, frame):
            raise TimeoutError
        class Item:
            def __init__(self):
                self.value = 1
            def {stage}(self, *state):
                vars(self).update(*state)
                if os.getpid() == PARENT:
                    signal.raise_signal(signal.SIGALRM)
        signal.signal(signal.SIGALRM, alarm)
        with gpupool.Pool(1) as pool, gpupool.Service(identity) as service:
            with pytest.raises(TimeoutError):
                {call}
            assert pool.map(identity, [1]) == service.map([1]) == [1]
    """)
