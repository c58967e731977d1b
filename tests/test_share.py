"""What is in a `share`'s snapshot, and what is not."""

import gc
import threading

import pytest
from helpers import comes_true, need

import gpupool


@pytest.mark.parametrize("route", ["global", "argument", "nested", "forwarded"])
def test_a_shares_code_sees_the_globals_as_of_each_call(script, route):
    script(f"""
        import gpupool
        scale = 1
        class Model:
            bias = 0
            def predict(self):
                return scale + self.bias + late
        with gpupool.Pool(2) as pool:
            late = 0
            handle = pool.apply(lambda: gpupool.share(Model())) if {route!r} == "forwarded" else gpupool.share(Model())
            outer = gpupool.share([handle])
            call = {{
                "global": lambda: pool.broadcast(lambda: handle.get().predict()),
                "nested": lambda: pool.broadcast(lambda: outer.get()[0].get().predict()),
            }}.get({route!r}, lambda: pool.map(lambda h: h.get().predict(), [handle] * 2))
            for scale, Model.bias, late in (10, 0, 0), (10, 5, 0), (20, 5, 100):
                assert call() == [scale + Model.bias + late] * 2
    """)


def test_a_shared_function_is_the_scripts_own_and_may_name_a_later_global(script):
    script("""
        import gpupool
        def step():
            return factor
        handle = gpupool.share(step)
        factor = 2
        with gpupool.Pool(1) as pool:
            assert pool.apply(lambda: handle.get()()) == 2
            assert pool.apply(lambda: handle.get() is step) and handle.get() is step
    """)


def test_a_workers_share_brings_the_earlier_one_that_it_names(script):
    script("""
        import gpupool
        class Node(int):
            def base(self):
                return root.get()
        def make():
            global root
            root = gpupool.share(Node(10))
            return gpupool.share(Node(20))
        with gpupool.Pool(1) as maker, gpupool.Pool(1) as user:
            assert user.apply(lambda handle: handle.get().base(), [maker.apply(make)]) == 10
    """)


def test_a_global_that_a_shares_code_assigns_is_the_workers_own(script):
    script("""
        import gpupool
        calls = 0
        def count():
            global calls
            calls += 1
            return calls
        handle = gpupool.share(count)
        with gpupool.Pool(1) as pool:
            assert [pool.apply(lambda: handle.get()()) for _ in range(3)] == [1, 2, 3]
    """)


def test_a_workers_share_brings_none_of_its_globals_until_it_is_opened(script):
    script("""
        import gpupool
        def make():
            global table
            table = [7]
            return gpupool.share(lambda: table[0])
        with gpupool.Pool(1) as pool:
            handle = pool.apply(make)
        assert "table" not in globals() and handle.get()() == 7
    """)


@pytest.mark.parametrize("name", ["latest", "Policy.latest"])
def test_a_share_does_not_keep_the_one_that_it_replaces(script, name):
    need("numpy")
    script(f"""
        import os, gpupool, helpers, numpy, psutil
        class Policy:
            latest = None
            def __init__(self, step):
                self.weights = numpy.full(1 << 17, step)
            def is_current(self):
                return {name}.get().weights[0] == self.weights[0]
        latest, counts = None, []
        with gpupool.Pool(1) as pool:
            for step in range(40):
                {name} = gpupool.share(Policy(step))
                assert pool.apply(lambda handle: handle.get().is_current(), [{name}])
                counts.append(psutil.Process().num_fds())
            helpers.wait_until(lambda: psutil.Process().num_fds() <= counts[2] + 2)
    """)


def test_a_fork_during_another_threads_get_loads_its_own(script):
    script("""
        import os, signal, threading, gpupool
        class Slow:
            def __reduce__(self):
                return load, ()
        def load():
            if threading.current_thread().name == "loader":
                threading.current_thread().meeting.wait()
                threading.current_thread().meeting.wait()
            return 7
        handle = gpupool.share(Slow())
        thread = threading.Thread(target=handle.get, name="loader")
        thread.meeting = threading.Barrier(2)
        thread.start()
        thread.meeting.wait()
        if not (pid := os.fork()):
            signal.alarm(10)
            os._exit(handle.get())
        thread.meeting.wait()
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    """)


def test_a_lock_whose_maker_has_ended_is_explained(script):
    script("""
        import gpupool, pytest
        pool = gpupool.Pool(1)
        handles = pool.apply(lambda: [gpupool.share(gpupool.Value("i", 7)), gpupool.share(gpupool.Lock())])
        pool.close()
        pool.join()
        for handle in handles:
            with pytest.raises(FileNotFoundError, match="Make it in the parent"):
                handle.get()
    """)


def test_a_share_keeps_its_locks_and_values_for_as_long_as_any_process_has_it(script):
    script("""
        import gpupool
        def make():
            return gpupool.share([gpupool.Lock(), gpupool.Value("i", 7)])
        def check(handle):
            gpupool.Value("i", -1)  # it would take the memory of one that had been freed
            lock, value = handle.get()
            with lock:
                assert value.value == 7
        process = gpupool.Process(target=check, args=[make()])
        process.start()
        process.join()
        assert process.exitcode == 0
        check(gpupool.share([make()]).get()[0])
        near, far = gpupool.Pipe()
        near.send(make())
        check(far.recv())
        with gpupool.Pool(1) as pool:
            handle = pool.apply(make)
            pool.map(abs, range(9))
            check(handle)
    """)


def test_a_shared_memmap_is_a_read_only_view_of_one_copy(script, tmp_path):
    need("numpy")
    script(f"""
        import gpupool, numpy
        numpy.save({str(tmp_path / "table.npy")!r}, numpy.arange(1 << 18))
        handle = gpupool.share(numpy.load({str(tmp_path / "table.npy")!r}, mmap_mode="r")[::2])
        with gpupool.Pool(1) as pool:
            seen = pool.apply(lambda: (type(table := handle.get()), table.flags.writeable, table[5]))
        assert seen == (numpy.memmap, False, 10), seen
    """)


def test_a_share_in_a_queue_says_when_its_sender_has_ended(script):
    script("""
        import gpupool, pytest
        queue = gpupool.Queue()
        process = gpupool.Process(target=lambda: queue.put(gpupool.share(bytes(1 << 20))))
        process.start()
        process.join()
        with pytest.raises(OSError, match="Keep the sender alive"):
            queue.get()
    """)


def test_no_thread_is_left_once_nothing_is_lent():
    def is_lending():
        return any(thread.name == "gpupool-loans" for thread in threading.enumerate())

    with gpupool.Pool(1) as pool:
        for value in 1, 2:  # the second needs a new thread
            handle = gpupool.share([gpupool.Value("i", value)])
            assert is_lending()
            assert pool.apply(lambda handle: handle.get()[0].value, (handle,)) == value
            del handle
            assert comes_true(lambda: pool.apply(gc.collect) >= 0 and not is_lending(), 10)
