"""One bad item, replica or caller costs only its own call."""

import gc
import itertools
import os
import pathlib
import re
import resource
import signal
import subprocess
import sys
import threading
import time

import faults
import leaks
import numpy
import pytest
import simcuda
from helpers import is_running, note, notes, wait_until

import gpupool
from gpupool._service import loads

ONE_BATCH = {"max_batch": 8, "max_wait": 0.2}


def failing_at_3(fail, log=os.devnull):
    def func(batch):
        note(log, ",".join(map(str, batch)))
        if 3 in batch:
            fail()
        return batch * 10

    return func


def outcomes(service):
    results = service.map(range(8), return_exceptions=True)
    assert results[:3] + results[4:] == [0, 10, 20, 40, 50, 60, 70]
    assert results[3].task_index == 3
    return results[3]


def test_an_error_is_narrowed_down_to_its_item(tmp_path):
    class Refused(Exception):
        pass

    def refuse():
        raise Refused("no")

    with gpupool.Service(failing_at_3(refuse, tmp_path / "log"), max_batch=8, max_wait=300) as service:
        error = outcomes(service)
    assert type(error) is Refused and "in refuse" in str(error.__cause__)
    assert notes(tmp_path / "log") == ["0,1,2,3,4,5,6,7", "0,1,2,3", "0,1", "2,3", "2", "3", "4,5,6,7"]


@pytest.mark.parametrize(("fail", "error"), [(sys.exit, gpupool.WorkerDiedError), (iter(()).__next__, RuntimeError)])
def test_an_exception_that_would_end_the_caller_quietly_is_wrapped(fail, error):
    with gpupool.Service(failing_at_3(fail), **ONE_BATCH) as service:
        assert type(outcomes(service)) is error


@pytest.mark.parametrize("retries", [0, 2])
def test_an_item_that_kills_its_replica_fails_alone(retries, tmp_path):
    func = failing_at_3(lambda: faults.die("segfault"), tmp_path / "log")
    with gpupool.Service(func, retries=retries, **ONE_BATCH) as service:
        error = outcomes(service)
        assert service.status().workers[0].restarts == 2 + retries
    assert type(error) is gpupool.WorkerDiedError and error.exitcode == -signal.SIGSEGV
    assert notes(tmp_path / "log").count("3") == 1 + retries


def test_an_item_that_hangs_fails_alone():
    with gpupool.Service(failing_at_3(faults.hold_the_gil), task_timeout=2, **ONE_BATCH) as service:
        error = outcomes(service)
    assert type(error) is gpupool.TaskTimeoutError and error.timeout == 2


def test_an_item_that_spoils_the_context_fails_alone(eight_gpus):
    with gpupool.Service(failing_at_3(simcuda.spoil), 1, backend=simcuda.SIM, **ONE_BATCH) as service:
        assert type(outcomes(service)) is gpupool.DeviceError


def test_batches_shrink_when_memory_runs_out(eight_gpus, tmp_path):
    def func(batch):
        note(tmp_path / "log", len(batch))
        if len(batch) > 2 or -1 in batch:
            raise simcuda.OutOfMemory
        return [simcuda.cache_releases] * len(batch)

    with gpupool.Service(func, 1, backend=simcuda.SIM, max_batch=8, max_wait=300) as service:
        assert service.map(range(8)) == service.map(range(8)) == [2] * 8
        assert notes(tmp_path / "log") == ["8", "4", *"2" * 8]
        assert [type(x) for x in service.map([-1, 0], return_exceptions=True)] == [simcuda.OutOfMemory, int]


def test_what_cannot_cross_fails_alone():
    def func(batch):
        return [{"lock": threading.Lock, "bad": faults.FailsToLoad}.get(name, str)() for (name,) in batch]

    items = [["a"], [threading.Lock()], [faults.FailsToLoad()], ["lock"], ["bad"], ["b"]]
    with gpupool.Service(func, **ONE_BATCH) as service:
        first, *errors, last = service.map(items, return_exceptions=True)
        assert isinstance(service.submit(threading.Lock()).exception(), gpupool.SerializationError)
    assert first == last == "" and all(isinstance(error, gpupool.SerializationError) for error in errors)


def test_a_func_that_cannot_take_a_batch_is_pointed_out():
    with pytest.warns(RuntimeWarning, match="passed in smaller batches.*ValueError"):  # noqa: SIM117
        with gpupool.Service(lambda batch: [batch.item()], max_batch=2, max_wait=300) as service:
            assert service.map([5, 6]) == [5, 6]


def test_a_caller_gets_an_exception_whose_class_it_never_had(script):
    source = """
        import gpupool

        class Refused(Exception):
            pass

        def refuse(batch):
            raise Refused

        with gpupool.Service(refuse) as service, gpupool.Pool(1) as pool:
            assert type(pool.map(service, [1], return_exceptions=True)[0]) is Refused
    """
    script(source)


def test_a_stopped_replica_is_replaced_under_a_timeout():
    with gpupool.Service(lambda batch: [os.getpid()], task_timeout=2) as service:
        os.kill(first := service(0), signal.SIGSTOP)
        assert service(0) != first


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_caller_that_dies_or_stalls_holds_up_nobody(signum):
    def call_and_stop(service):
        for _ in service.imap([1 << 20] * 100):  # the first replies are too large for the socket
            os.kill(os.getpid(), signum)

    with gpupool.Service(lambda batch: [bytes(n) for n in batch], max_batch=4) as service:
        child = gpupool.Process(target=call_and_stop, args=(service,))
        child.start()
        wait_until(lambda: not is_running(child.pid) or ") T " in pathlib.Path(f"/proc/{child.pid}/stat").read_text())
        assert service.map(range(50)) == [bytes(n) for n in range(50)]
        child.kill()
        child.join()


def test_an_interrupted_call_does_not_answer_the_next():
    started, gate = gpupool.Event(), gpupool.Event()
    with gpupool.Service(lambda batch: started.set() or (gate.wait() and batch)) as service:
        main = threading.main_thread().ident
        thread = threading.Thread(target=lambda: started.wait() and signal.pthread_kill(main, signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            thread.start()
            service(numpy.full(9999, 1))
        gate.set()
        assert all((service(numpy.full(9999, n)) == n).all() for n in (2, 3))


def test_closing_ends_the_calls_of_every_process():
    with gpupool.Pool(1) as pool:
        with gpupool.Service(lambda batch: time.sleep(1000)) as service:
            task, future = pool.apply_async(service, (0,)), service.submit(0)
            wait_until(lambda: service.status().workers[0].state == "busy")
        assert future.done()
        for wait in task.get, future.result, service.status, lambda: service(0), lambda: pool.apply(service, (0,)):
            with pytest.raises(gpupool.Error, match="closed"):
                wait()


def test_calls_raise_when_the_owner_is_killed(script):
    source = """
        import gpupool, os, signal, time

        service = gpupool.Service(lambda batch: batch)
        service(0)
        print(service.status().workers[0].pid, flush=True)
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            while True:
                service(0)
        except gpupool.Error as error:
            print(error)
    """
    pid, error = script(source, check=False).stdout.splitlines()
    assert "has ended" in error
    wait_until(lambda: not is_running(int(pid)))


def test_a_failed_start_is_raised_by_every_member():
    with gpupool.Service(abs, 2, lambda: 1 / 0) as service:
        for member in service.wait_ready, lambda: service.submit(1).result(), lambda: service.update(abs):
            with pytest.raises(gpupool.WorkerStartError) as caught:
                member()
            assert type(caught.value.__cause__) is ZeroDivisionError


@pytest.mark.filterwarnings("ignore:gpupool")
def test_the_others_serve_while_one_replica_cannot_be_replaced(tmp_path):
    def start():
        assert not notes(tmp_path / "broken")

    with gpupool.Service(lambda batch: [os.getpid()] * len(batch), 2, start) as service:
        service.wait_ready()
        doomed, other = (worker.pid for worker in service.status().workers)
        note(tmp_path / "broken", "x")
        os.kill(doomed, signal.SIGKILL)
        assert set(service.map(range(50))) == {other}
        service.update(lambda batch: batch + 1)
        assert service(1) == 2


def test_it_works_where_no_large_file_may_be_written(script):
    source = """
        import gpupool, numpy, resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16,) * 2)
        with gpupool.Service(lambda batch: batch + 1) as service:
            assert all((result == 2).all() for result in service.map([numpy.ones(1 << 17)] * 9))
    """
    script(source)


def test_a_short_soak():
    command = [sys.executable, "-m", "benchmarks.soak_service", "--calls", "4000", "--callers", "3"]
    done = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"([\d,]+) right", done.stdout)[1].replace(",", "")) >= 4000


def interrupt_at(step, action):
    """Raise KeyboardInterrupt where a signal could: after the C call of this number. Return whether there was one."""
    steps = itertools.count()

    def profile(frame, event, argument):
        is_ours = frame.f_globals["__name__"].startswith(("gpupool", "threading", "concurrent", "socket"))
        if event == "c_return" and is_ours and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("member", ["submit", "imap"])
def test_an_interrupt_at_any_step_leaves_no_lock_held(member):
    with gpupool.Service(lambda batch: time.sleep(0.002) or batch) as service:
        action = {"submit": lambda: service.submit(0).result(), "imap": lambda: list(service.imap(iter([0])))}[member]
        for step in itertools.count():
            assert [service.submit(n).result(20) for n in (1, 2)] == [1, 2]
            if not interrupt_at(step, action):
                break
        assert step > 5


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("member", ["call", "submit", "imap"])
def test_an_interrupt_at_any_step_of_a_first_call_leaks_nothing(member, monkeypatch):
    monkeypatch.setattr("gpupool._service.submitter._IDLE_SECONDS", 0.001)
    item = numpy.ones(999)  # large enough for shared memory
    with gpupool.Service(lambda batch: batch) as service:
        action = {
            "call": lambda: service(item),
            "submit": lambda: service.submit(item).result(),
            "imap": lambda: list(service.imap(iter([item]))),
        }[member]
        service.wait_ready()
        before = leaks.descriptors() | leaks.threads()
        for step in itertools.count():
            service._close_idle()  # so that it connects again
            if not interrupt_at(step, action):
                break
        service._close_idle()
        wait_until(lambda: gc.collect() >= 0 and leaks.descriptors() | leaks.threads() <= before)
        assert step > 5


CHECKPOINTED = """
import sys, warnings, gpupool, numpy

WORDS = {"a", "b", "c"}
OFFSET = int(sys.argv[1])

class Model:
    def __init__(self, scale):
        self.weights = numpy.full(9999, scale)

    def __call__(self, batch):
        return batch * self.weights[0] + OFFSET + len(WORDS)

def task(n):
    print("ran")
    return int(service(n))

def run():
    try:
        print(pool.map(task, [10], checkpoint="results.db"))
    except gpupool.Error as error:
        print(str(error).splitlines()[0].partition("changed since: ")[2])

warnings.simplefilter("error")
model = Model(1)
with gpupool.Service(model) as service, gpupool.Pool(1) as pool:
    model.weights[0] = 2  # the service has a snapshot
    run()
    service.update(model)
    run()
    service.update(Model(1))
    run()
"""


def test_a_checkpoint_notices_a_change_to_the_model_of_a_service(script):
    def run(offset, hash_seed):
        return script(CHECKPOINTED, offset, env={"PYTHONHASHSEED": hash_seed}).stdout.splitlines()

    resumed = ["[13]", "service, the service's func", "[13]"]
    assert run(0, "1") == ["ran", *resumed] and run(0, "2") == resumed
    assert run(1, "3")[0] == "service, the service's OFFSET"


def test_a_checkpoint_names_what_it_cannot_read_of_a_service(tmp_path):
    lock = gpupool.Lock()
    with gpupool.Service(lambda batch: lock and batch) as service, gpupool.Pool(1) as pool:
        with pytest.warns(RuntimeWarning, match=r"Lock in func.* \(in a service\)"):
            assert pool.map(lambda n: service(n), [1], checkpoint=tmp_path / "results.db") == [1]
        with gpupool.Service(abs, 1, lambda: 1 / 0) as service, pytest.raises(gpupool.WorkerStartError):
            pool.map(lambda n: service(n), [1], checkpoint=tmp_path / "results.db")


def test_an_exit_has_its_code_and_a_timeout_its_stack():
    def misbehave(batch):
        return sys.exit(3) if batch[0] else time.sleep(60)

    with gpupool.Service(misbehave, task_timeout=1) as service:
        died, late = (service.submit(n).exception() for n in (1, 0))
    assert isinstance(died, gpupool.WorkerDiedError) and died.exitcode == 3 and died.pid
    assert isinstance(late, gpupool.TaskTimeoutError) and "in misbehave" in late.stack


def test_a_caller_that_polls_gives_up_on_a_long_batch_and_notices_a_death(monkeypatch):
    monkeypatch.setattr(loads, "seconds_to_poll", lambda row: 0.05)
    with gpupool.Service(lambda batch: faults.die("segfault") if batch[0] < 0 else [time.sleep(batch[0])]) as service:
        assert service(0.0) is None
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        assert service(0.3) is None
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > before  # it slept
        monkeypatch.setattr(loads, "seconds_to_poll", lambda row: 1000.0)
        with pytest.raises(gpupool.WorkerDiedError):
            service(-1.0)
        assert service(0.0) is None


@pytest.mark.parametrize(
    ("seconds", "size", "waiting", "cores", "polls"),
    [
        (4e-4, 1, 1, 4, True),
        (4e-4, 1, 1, 0, False),
        (4e-3, 1, 1, 16, False),
        (4e-4, 8, 1, 16, False),
        (4e-4, 1, 30, 16, False),
    ],
)
def test_callers_poll_only_for_short_batches_and_with_cores_to_spare(seconds, size, waiting, cores, polls):
    [row] = loads.rows(loads.new_page(1), 1)
    loads.reset(row, cores)
    assert not loads.seconds_to_poll(row)
    row[loads.BATCH_SECONDS], row[loads.BATCH_SIZE], row[loads.WAITING] = seconds, size, waiting
    assert bool(loads.seconds_to_poll(row)) == polls


def test_one_large_result_reserves_no_memory_for_later_calls():
    with gpupool.Service(lambda sizes: [numpy.ones(size, "u1") for size in sizes]) as service:
        assert len(service(16 << 20)) == 16 << 20 and len(service.map([1] * 300)) == 300
        assert not sum(caller.encoder.slots.bytes for caller in service._idle)
        assert [len(service(1 << 20)) for _ in range(3)] == [1 << 20] * 3
        assert 1 << 20 < sum(caller.encoder.slots.bytes for caller in service._idle) <= 8 << 20
