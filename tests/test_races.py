"""Orders of events that are rare, made common."""

import itertools
import os
import sys
import threading
import time

import faults
import leaks
import pytest
from helpers import note, notes, wait_until

import gpupool


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_no_result_is_made_up_when_a_worker_dies_far_ahead_of_the_driver():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (0.5,)

    def task(x):
        if x == 2150:
            faults.die("exit")
        return SlowToLoad() if x == 2000 else bytes(70_000) if 2000 < x < 2150 else x

    with gpupool.Pool(1) as pool:
        results = list(pool.imap(task, range(2200), return_exceptions=True))
    assert results[2001:2150] == [bytes(70_000)] * 149
    assert isinstance(results[2150], gpupool.WorkerDiedError)


def test_close_never_overtakes_a_submission(eager_switching):
    for _ in range(60):
        pool = gpupool.Pool(1)
        pool.apply_async(abs, (-1,)).get()
        last = pool.apply_async(abs, (-2,))
        pool.close()
        pool.join()
        assert last.get(0) == 2


def test_close_waits_for_another_threads_apply(monkeypatch, tmp_path):
    monkeypatch.setattr("gpupool._workers.group.EXIT_SECONDS", 0.05)
    monkeypatch.setattr("gpupool._pool.direct_call.SECONDS", 0.3)
    results = []
    with gpupool.Pool(1) as pool:

        def call():
            wait_until(lambda: pool.apply(int) or pool._engine._driver.lender.lent)
            results.append(pool.apply(lambda: note(tmp_path / "in", 1) or time.sleep(1) or "done"))

        thread = threading.Thread(target=call)
        thread.start()
        wait_until(lambda: notes(tmp_path / "in"))
        pool.close()
        thread.join()
    assert results == ["done"]


def test_quick_applies_see_each_new_global_closure_and_share_and_keep_none(script):
    script("""
        import gc, sys, time, gpupool
        sys.setswitchinterval(1e-6)

        class Model:
            pass

        def read(handle):
            return model.n, handle.get()

        def count_kept():
            return sum(isinstance(obj, gpupool.Shared) or type(obj).__name__ == "_Entry" for obj in gc.get_objects())

        with gpupool.Pool(1) as pool:
            for n in range(1000):
                model = Model()
                model.n = n // 3
                for _ in range(2):
                    assert pool.apply(read, [gpupool.share(n)]) == (n // 3, n)
                del model
                size = 1 << 21 if n % 100 == 99 else n
                assert pool.apply((lambda data: lambda: len(data))(bytearray(size))) == size
            deadline = time.monotonic() + 10
            while pool.apply(count_kept) > 20:
                assert time.monotonic() < deadline
    """)


def test_a_batchs_small_containers_outlive_a_crash_in_it():
    def task(x):
        if x == 2500:
            faults.die("exit")
        return [{"x": x, None: "y" * 900}, (x, "\ud800"), [x], str(x)][x % 4]

    with gpupool.Pool(1) as pool:
        results = list(pool.imap(task, range(3000), return_exceptions=True))
    assert isinstance(results.pop(2500), gpupool.WorkerDiedError)
    assert results == [task(x) for x in range(3000) if x != 2500]


def test_a_signal_handler_may_terminate_the_pool(script):
    script("""
        import signal, gpupool
        for size in [1, 1 << 20] * 5:
            pool = gpupool.Pool(1)
            signal.signal(signal.SIGALRM, lambda *_: pool.terminate())
            pool.apply(int)
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            try:
                while True:
                    pool.apply_async(len, (bytes(size),)).get()
            except (ValueError, gpupool.Error):
                pass
    """)


def test_many_callbacks_may_each_wait_while_holding_a_lock():
    lock, seen = threading.Lock(), []

    def callback(x):
        with lock:
            seen.append(pool.apply_async(abs, (-x,)).get())

    with gpupool.Pool(2) as pool:
        for result in [pool.apply_async(abs, (x,), callback=callback) for x in range(600)]:
            result.get(60)
    assert sorted(seen) == list(range(600))


def test_a_dropped_imap_finishes_a_list_and_lets_go_of_an_iterator(tmp_path):
    with gpupool.Pool(2) as pool:
        before = leaks.threads()
        next(pool.imap(abs, itertools.count()))
        next(pool.imap(lambda x: x % 1000 or note(tmp_path / "ran", x), range(20_000)))
        assert wait_until(lambda: len(notes(tmp_path / "ran")) == 20 and leaks.threads() == before)
        assert wait_until(lambda: not pool._engine._driver.calls.jobs)


def test_the_environment_may_change_while_workers_are_replaced(eager_switching):
    with gpupool.Pool(1, maxtasksperchild=1) as pool:
        pending = pool.map_async(abs, range(60))
        while not pending.ready():
            os.environ["COMES_AND_GOES"] = "1"
            del os.environ["COMES_AND_GOES"]
        assert pending.get() == list(range(60))


def test_one_tasks_oddity_does_not_stop_the_pool():
    class Odd(Exception):
        def __reduce__(self):
            return str, ("no exception",)

    def fail():
        raise Odd

    with gpupool.ProcessPoolExecutor(1) as executor:
        executor.submit(time.sleep, 0.2)
        executor.submit(int).set_exception(KeyError())
        with pytest.raises(gpupool.SerializationError, match="not an exception"):
            executor.submit(fail).result()


def test_a_returned_lock_lives_until_the_parent_has_it():
    with gpupool.Pool(2) as pool:
        assert all(lock.acquire(False) for lock in pool.map(lambda _: gpupool.Lock(), range(100)))


def test_looking_at_the_running_frames_survives_a_collection_that_frees_a_thread_local(script):
    source = """
        import gc, threading
        from gpupool._serialize import script
        def look():
            return script.code()
        for threshold in range(1, 30):
            gc.collect(0)
            gc.set_threshold(1 << 20)
            cycle = [threading.local()]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(gc.get_count()[0] + threshold)
            assert look()
        assert gc.isenabled()
    """
    script(source, timeout=60)


def test_a_globals_old_value_may_be_freed_while_its_new_one_is_pickled(script):
    script("""
        import gpupool, sys
        class Model:
            def __init__(self, weight):
                self.weights = [weight]
        class Optimizer:
            def __init__(self, model):
                self.weights = model.weights
            def __getstate__(self):
                del sys.old[-1:]  # as the collector may, at any time
                return vars(self)
        def task():
            return model.weights, optimizer.weights is model.weights
        with gpupool.Pool(1) as pool:
            model = None
            for delay in range(8):
                sys.old = [model] + [None] * (delay // 2)
                model = Model(delay)
                optimizer = Optimizer(model)
                assert pool.apply(task) == ([delay], True)
    """)
