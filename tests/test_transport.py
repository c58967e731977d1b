"""Shared segments: reused, yet always private to whoever holds an array."""

import gc
import os
import subprocess

import leaks
import psutil
import pytest
from helpers import comes_true, need, wait_until

import gpupool
from gpupool._shm import leases

np = need("numpy")
MIB = 1 << 20


@pytest.fixture
def pool():
    with gpupool.Pool(1) as pool:
        yield pool


def echo(pool, value):
    return pool.apply(lambda x: x, (value,))


def segments_of(pid):
    with open(f"/proc/{pid}/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:gpupool " in line}


def test_segments_are_reused_and_given_back_when_idle(pool):
    worker, seen = pool.apply(os.getpid), set()
    for _ in range(30):
        assert echo(pool, np.ones(MIB)).sum() == MIB
        seen |= segments_of(os.getpid())
    assert 2 <= len(seen) <= 4
    assert wait_until(lambda: not segments_of(worker) and not segments_of(os.getpid()))


def test_what_is_kept_is_never_overwritten_on_either_side(pool):
    kept = [echo(pool, np.full(MIB // 8, i))[5:] for i in range(150)]
    store = {"__name__": "__main__", "kept": []}
    exec("def keep(a): kept.append(a); return [int(k[-1]) for k in kept]", store)
    assert pool.map(store["keep"], [np.full(MIB // 8, i) for i in range(150)])[-1] == list(range(150))
    pool.terminate()
    assert [(array.min(), array.max()) for array in kept] == [(i, i) for i in range(150)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_result_stays_private_across_a_fork(pool):
    dropped, kept = (pool.apply(np.full, (MIB, 1.0)) for _ in range(2))
    go, tell = os.pipe()
    if (child := os.fork()) == 0:
        kept[:] = 2
        os.read(go, 1)
        os._exit(0 if (dropped == 1).all() else 1)
    del dropped
    for _ in range(4):
        pool.apply(np.full, (MIB, 3.0))
    os.write(tell, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert (kept == 1).all()
    os.close(go)
    os.close(tell)


class Tagged(np.ndarray):
    pass


ARRAYS = {
    "fortran": lambda n: np.asfortranarray(np.arange(n * 6.0).reshape(n, 6)),
    "strided": lambda n: np.arange(n * 8).reshape(n, 8)[::-2, 1::3],
    "broadcast": lambda n: np.broadcast_to(np.arange(3), (n, 3)),
    "big-endian": lambda n: np.arange(n, dtype=">i4"),
    "structured": lambda n: np.ones(n, dtype=[("a", "u1"), ("b", "f8", 2)]),
    "dates": lambda n: np.arange(n).astype("M8[ms]"),
    "text": lambda n: np.array(["ab", "c"] * n),
    "objects": lambda n: np.array([[1], None] * n, dtype=object),
    "masked": lambda n: np.ma.masked_less(np.arange(n), 2),
    "record": lambda n: np.ones(n, dtype=[("a", "i2")]).view(np.recarray),
    "subclass": lambda n: np.arange(n).view(Tagged),
    "scalar": lambda n: np.array(1.5, "f2"),
    "empty": lambda n: np.zeros((0, n)),
}


def test_arrays_keep_their_dtype_shape_and_class(pool):
    for name, make in ARRAYS.items():
        for array in make(3), make(2000), make(40_000):
            back = echo(pool, {"deep": [array, array]})["deep"]
            assert back[0] is back[1], name
            assert (type(back[0]), back[0].dtype, back[0].shape) == (type(array), array.dtype, array.shape), name
            assert repr(back[0].tolist()) == repr(array.tolist()), name
            assert back[0].flags.writeable, name


def test_bytes_and_text_cross_at_any_size(pool):
    for size in 0, 1023, 1024, 65_535, 65_536, 5 * MIB:
        values = [os.urandom(size), bytearray(size), "é" * size]
        assert pool.map(lambda x: x, values) == values


def test_a_view_sends_only_its_own_elements(pool):
    whole = np.zeros((64, MIB), "u1")
    assert echo(pool, whole[:, ::1024]).nbytes == 64 * 1024
    assert sum(os.stat(f"/proc/self/fd/{d.split()[1]}").st_size for d in leaks.descriptors() if "gpupool " in d) < MIB


def test_imap_holds_few_large_items_at_a_time(pool):
    made = []

    def inputs():
        while True:
            made.append(1)
            yield np.zeros(16 * MIB, "u1")

    results = pool.imap(lambda a: a, inputs())
    for _ in range(20):
        next(results)
    assert wait_until(lambda: len(made) > 20)
    assert len(made) < 40


LARGE_THINGS = {
    "key": lambda n: {f"{n:200000}": n},
    "strings": lambda n: [f"{n:1000}" for _ in range(60)],
    "integer": lambda n: n + (1 << 500_000),
    "integer in a tuple": lambda n: (n, 1 << 3_000_000),
    "every other integer": lambda n: n % 2 << 1_000_000,
}


@pytest.mark.parametrize("make", LARGE_THINGS.values(), ids=LARGE_THINGS)
def test_imap_reads_few_large_items_even_in_small_containers(pool, monkeypatch, make):
    monkeypatch.setattr("gpupool._pool.maps._BYTES_AHEAD", 4 * MIB)
    read = []
    results = pool.imap(bool, (read.append(n) or make(n) for n in range(10_000)))
    assert [next(results) for _ in range(20)] == [bool(make(n)) for n in range(20)]
    assert not comes_true(lambda: len(read) > 1000, 0.5)


@pytest.mark.parametrize("make", LARGE_THINGS.values(), ids=LARGE_THINGS)
def test_imap_holds_few_large_results_even_in_small_containers(pool, monkeypatch, make):
    monkeypatch.setattr("gpupool._pool.maps._BYTES_AHEAD", 4 * MIB)
    started = gpupool.RawValue("i")

    def task(n):
        started.value += 1
        return make(n)

    results = pool.imap(task, range(10_000))
    assert [next(results) for _ in range(20)] == [make(n) for n in range(20)]
    assert not comes_true(lambda: started.value > 1000, 0.5)


def test_a_hundred_thousand_kept_results_under_a_low_descriptor_limit(script):
    # 70 KB each would need 7 GB; the limits that matter are counts, so lower the sizes at which they apply.
    source = """
        import resource, numpy as np, gpupool
        from gpupool._serialize import payload
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        def small_segments():
            payload.LARGE = payload._WORTH_A_VIEW = 4096
        small_segments()
        with gpupool.Pool(2, small_segments) as pool:
            kept = pool.map(lambda i: np.full(512, i), range(100_000))
        assert all(array[0] == array[-1] == i for i, array in enumerate(kept))
    """
    script(source)


def test_kept_results_are_copied_out_before_mappings_run_short(pool, monkeypatch):
    monkeypatch.setattr(leases, "_MOST_HELD", 10)
    kept = [pool.apply(np.full, (MIB // 4, i)) for i in range(50)]
    assert [(array.min(), array.max()) for array in kept] == [(i, i) for i in range(50)]
    assert 10 <= len(segments_of(os.getpid())) <= 13


@pytest.mark.skipif(psutil.virtual_memory().available < 12 << 30, reason="needs 12 GiB")
def test_one_array_over_four_gibibytes(pool):
    array = np.zeros((4 << 30) + 4096, "u1")
    array[-1] = 7
    assert pool.apply(lambda a: (a.size, int(a[-1]), int(a[1 << 31])), (array,)) == (array.size, 7, 0)


def test_a_small_dev_shm_does_not_matter(script):
    shrink = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*shrink, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace here")
    source = f"""
        import os, sys, numpy as np, gpupool
        if os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize != 64 << 20:
            os.execvp("unshare", [*{shrink!r}, sys.executable, __file__])
        with gpupool.Pool(2) as pool:
            print([int(a.sum()) for a in pool.map(lambda a: a + 1, [np.zeros(100 << 20, "u1")] * 2)])
    """
    assert script(source).stdout == f"{[100 << 20] * 2}\n"


def test_the_socket_carries_the_data_when_shared_memory_cannot_be_had(script):
    script("""
        import resource, signal, numpy as np, gpupool
        def no_large_files():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
        no_large_files()
        table = np.arange(1 << 20)
        handle = gpupool.share(table)
        with gpupool.Pool(1, no_large_files) as pool:
            result = pool.apply(lambda a: a + table + handle.get(), (table,))
        assert (result == 3 * table).all() and result.flags.writeable
        assert "memfd:gpupool" not in open("/proc/self/maps").read()
    """)


def test_shared_arrays_are_read_only_views_of_one_copy():
    handle = gpupool.share({"table": np.arange(4 * MIB)})

    def look():
        table = handle.get()["table"]
        return int(table.sum()), table.flags.writeable, segments_of(os.getpid())

    with gpupool.Pool(2) as pool:
        one, other = pool.broadcast(look)
        with pytest.raises(gpupool.WorkerDiedError):
            pool.apply(lambda: (handle.get(), os._exit(1)))
        assert pool.broadcast(look) == [one, other]
    assert one == other
    assert (one[0], one[1], len(one[2])) == (int(handle.get()["table"].sum()), False, 1)


@pytest.mark.parametrize("route", ["argument", "capture", "global"])
def test_a_share_is_freed_when_its_last_handle_goes(pool, route):
    worker = pool.apply(os.getpid)
    space = {"__name__": "__main__", "handle": gpupool.share(np.ones(MIB))}
    exec("def use(): return handle.get().sum()", space)
    calls = {
        "argument": lambda h: pool.apply_async(lambda x: x.get().sum(), (h,)).get(),
        "capture": lambda h: pool.map(lambda _: h.get().sum(), [0])[0],
        "global": lambda h: pool.apply(space["use"]),
    }
    gc.disable()
    try:
        assert calls[route](space["handle"]) == MIB
        assert segments_of(worker)
        del space["handle"]
        assert wait_until(lambda: not segments_of(worker) and not segments_of(os.getpid()), 2)
    finally:
        gc.enable()


def test_a_loan_lasts_until_its_last_holder_drops_it_or_dies(script):
    script("""
        import os, signal, threading, weakref, gpupool, helpers

        class Memory:
            pass

        class Lender(gpupool.Backend):
            name = "sys"

            def reduces(self, cls):
                return cls is Memory

            def reduce(self, obj, transfer):
                return list, ([transfer.lend(obj, "GPU-0")],)

        def lent():
            memory = Memory()
            return gpupool.share(memory), weakref.ref(memory)

        gpupool.register_backend(Lender)
        handles, memories = map(list, zip(*(lent() for _ in range(50))))
        assert threading.active_count() == 2
        read, write = os.pipe()
        if not (pid := os.fork()):
            del handles[1:]
            own = lent()[1]
            os.write(write, bytes([helpers.comes_true(lambda: own() is None, 20)]))
            signal.pause()
        assert os.read(read, 1) == bytes([True])
        handles.clear()
        assert helpers.wait_until(lambda: not any(memory() for memory in memories[1:]))
        assert memories[0]() is not None
        os.kill(pid, signal.SIGKILL)
        assert helpers.wait_until(lambda: memories[0]() is None)
        os.waitpid(pid, 0)
    """)


def test_a_share_made_in_a_worker_outlives_it_and_goes_through_queues_and_processes(pool):
    handle = pool.apply(lambda: gpupool.share(np.ones(MIB)))
    pool.terminate()
    near, far = gpupool.Pipe()
    process = gpupool.Process(target=lambda h: far.send(h.get().sum() + far.recv().get().sum()), args=(handle,))
    process.start()
    near.send(gpupool.share(np.ones(MIB)))
    assert near.recv() == 2 * MIB
    process.join()


def test_a_value_given_to_each_task_leaves_no_descriptor_behind(pool):
    def bump(value):
        value.value += 1
        return psutil.Process().num_fds()

    values = [gpupool.Value("i", n) for n in range(30)]
    counts = [pool.apply(bump, [value]) for value in values]
    assert [value.value for value in values] == list(range(1, 31))
    assert counts[-1] <= counts[1]
