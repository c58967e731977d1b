"""Signals, exits and limits: nothing hangs, and nothing outlives the parent."""

import gc
import os
import signal
import subprocess
import time

import psutil
import pytest
from helpers import is_running, notes, wait_until

import gpupool


def family_of(process):
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


def all_gone(pids, seconds=20):
    return wait_until(lambda: not any(map(is_running, pids)), seconds)


@pytest.mark.parametrize("whole_group", [False, True])
def test_nothing_outlives_a_killed_parent(script, tmp_path, whole_group):
    (tmp_path / "endless_import.py").write_text("import faults; print('busy', flush=True); faults.hold_the_gil()")
    source = """
        import os, subprocess, time, faults, gpupool, helpers
        def busy():
            subprocess.Popen(["sleep", "1000"], start_new_session=True)
            print("busy", flush=True)
            faults.hold_the_gil()
        def watchful():
            print("busy", flush=True)
            gpupool.parent_process().join()
            helpers.note("noticed", "yes")
            faults.hold_the_gil()
        pool = gpupool.Pool(1)
        pool.apply_async(busy)
        gpupool.Process(target=watchful).start()
        gpupool.start(preload="endless_import")
        time.sleep(1000)
    """
    with script(source, popen=True, env={"PYTHONUNBUFFERED": ""}) as parent:
        assert [parent.stdout.readline() for _ in range(3)] == ["busy\n"] * 3
        family = family_of(parent)
        (os.killpg if whole_group else os.kill)(parent.pid, signal.SIGKILL)
        assert all_gone(family, 2)
    assert len(family) >= 5
    assert whole_group or notes(tmp_path / "noticed") == ["yes"]


def test_a_forked_child_does_not_keep_the_workers_alive(script):
    source = """
        import os, time, gpupool
        pool = gpupool.Pool(1)
        worker = pool.apply(os.getpid)
        if (child := os.fork()):
            print(worker, child, flush=True)
        time.sleep(1000)
    """
    with script(source, popen=True) as parent:
        worker, child = map(int, parent.stdout.readline().split())
        parent.kill()
        gone = all_gone([worker])
        os.kill(child, signal.SIGKILL)
    assert gone


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_workers_survive_a_signal_to_the_whole_job_if_the_parent_handles_it(script, signum):
    source = """
        import os, signal, sys, gpupool, helpers
        with gpupool.Pool(2) as pool:
            before = pool.broadcast(os.getpid)
            signal.signal(int(sys.argv[1]), lambda *_: helpers.note("signalled", 1))
            pending = pool.map_async(lambda _: helpers.wait_until(lambda: helpers.notes("signalled")), range(4))
            print("ready", flush=True)
            assert all(pending.get())
            assert pool.broadcast(os.getpid) == before
    """
    with script(source, int(signum), popen=True) as parent:
        parent.stdout.readline()
        for child in psutil.Process(parent.pid).children(recursive=True):
            if "resource_tracker" not in " ".join(child.cmdline()):
                child.send_signal(signum)
        parent.send_signal(signum)
        assert (parent.communicate(timeout=60)[1], parent.returncode) == ("", 0)


def test_sigterm_kills_a_worker_whose_parent_would_die_of_it():
    with gpupool.Pool(1) as pool, pytest.raises(gpupool.WorkerDiedError, match="SIGTERM"):
        pool.apply(lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(100)))


@pytest.mark.parametrize(
    "call",
    [
        "with gpupool.Pool(2) as pool: pool.map(task, range(100))",
        "pool = gpupool.Pool(2); list(pool.imap(task, range(100)))",
        "with gpupool.ProcessPoolExecutor(2) as pool: list(pool.map(task, range(100)))",
        "pool = gpupool.ProcessPoolExecutor(2); pool.submit(task, 1).result()",
    ],
)
def test_ctrl_c_gives_one_traceback_and_an_exit(script, call):
    source = f"""
        import faults, gpupool
        def task(x):
            print("busy", flush=True)
            faults.hold_the_gil()
        {call}
    """
    with script(source, popen=True) as parent:
        parent.stdout.readline()
        family = family_of(parent)
        os.killpg(parent.pid, signal.SIGINT)
        errors = parent.communicate(timeout=30)[1]
    assert (errors.count("Traceback"), parent.returncode) == (1, -signal.SIGINT), errors
    assert all_gone(family)


def test_a_pool_stays_usable_after_ctrl_c_and_drops_the_interrupted_tasks(script):
    script("""
        import os, signal, time, gpupool, helpers
        parent = os.getpid()
        def task(x=0):
            helpers.note("ran", x)
            if x == 0:
                os.kill(parent, signal.SIGINT)
            time.sleep(1000)
        with gpupool.Pool(2) as pool:
            for call in (
                lambda: pool.map(task, range(100)),
                lambda: list(pool.imap(task, range(100))),
                lambda: pool.map_async(task, range(100)).get(),
                lambda: pool.apply(task),
            ):
                try:
                    call()
                except KeyboardInterrupt:
                    assert pool.broadcast(abs, (-1,)) == [1, 1]
        assert helpers.notes("ran").count("0") == 4 and set(helpers.notes("ran")) <= {"0", "1"}
    """)


def test_an_interrupt_at_any_moment_leaves_the_pool_sound(script):
    script("""
        import random, signal, gpupool
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        with gpupool.Pool(2) as pool:
            calls = (
                lambda i: pool.apply(abs, (-i,)),
                lambda i: pool.apply_async(abs, (-i,)).get(),
                lambda i: pool.map(lambda x: x[0], [[i]] * 5)[4],
                lambda i: next(pool.imap(abs, [-i])),
            )
            for call in calls:
                call(0)
            def until_interrupted(call):  # a function, as Python 3.14 lets an interrupt escape a try around a loop
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.004))
                for i in range(2000):
                    assert call(i) == i
                signal.setitimer(signal.ITIMER_REAL, 0)
            for round in range(300):
                try:
                    until_interrupted(calls[round % 4])
                except KeyboardInterrupt:
                    pass
            assert pool.broadcast(abs, (-1,)) == [1, 1]
            pool.close()
            pool.join()
    """)


def start_helpers():
    orphan = subprocess.run(["sh", "-c", "sleep 1000 >/dev/null & echo $!"], stdout=subprocess.PIPE)
    return [os.getpid(), int(orphan.stdout), subprocess.Popen(["sleep", "1000"], start_new_session=True).pid]


@pytest.mark.parametrize("ending", ["terminate", "with", "collection"])
def test_ending_a_pool_ends_what_its_workers_started_and_nothing_else(ending):
    with subprocess.Popen(["sleep", "1000"]) as bystander, gpupool.Pool(1) as other:
        other_worker = other.apply(os.getpid)
        pool = gpupool.Pool(1)
        pids = pool.apply(start_helpers)
        if ending == "collection":
            del pool
            gc.collect()
        else:
            pool.terminate() if ending == "terminate" else pool.__exit__(None, None, None)
        assert all_gone(pids)
        assert bystander.poll() is None
        assert other.apply(os.getpid) == other_worker
        bystander.kill()


@pytest.mark.parametrize("place", ["task", "initializer"])
def test_what_finished_tasks_put_in_a_queue_outlives_the_pool(script, place):
    source = """
        import sys, time, gpupool

        class Slow(int):
            def __reduce__(self):
                time.sleep(0.02)
                return int, (int(self),)

        def put(n):
            queue.put(Slow(n))

        queue = gpupool.Queue()
        if sys.argv[1] == "task":
            with gpupool.Pool(2) as pool:
                pool.map(put, [7, 7])
        else:
            with gpupool.Pool(2, put, [7]) as pool:
                pool.wait_ready()
        queue.put(8)  # it needs the lock that the workers wrote under
        assert [queue.get(timeout=10) for _ in range(3)] == [7, 7, 8]
    """
    script(source, place)


def test_a_full_queue_does_not_keep_a_pool_from_ending(script):
    script("""
        import os, gpupool
        queue = gpupool.Queue()
        with gpupool.Pool(1) as pool:
            pool.apply(lambda: queue.put("x" * 10**6))
            [worker] = pool.broadcast(os.getpid)
        assert not os.path.exists(f"/proc/{worker}/fd/0")
    """)


@pytest.mark.parametrize("state", ["retired", "killed", "busy"])
def test_ending_a_pool_does_not_wait_for_a_worker_that_cannot_flush(script, state):
    source = """
        import os, signal, sys, time, gpupool
        from gpupool._workers import queue_flush

        queue_flush._SECONDS = 1000  # so that a wait shows as a hang
        queue, started = gpupool.Queue(), gpupool.Event()
        with gpupool.Pool(1, maxtasksperchild=1 if sys.argv[1] == "retired" else None) as pool:
            pid = pool.apply(lambda: queue.put(7) or os.getpid())
            assert queue.get(timeout=10) == 7
            if sys.argv[1] == "killed":
                os.kill(pid, signal.SIGKILL)
            elif sys.argv[1] == "busy":
                pool.apply_async(lambda: started.set() or time.sleep(1000))
                started.wait()
    """
    script(source, state, timeout=15)


def test_a_result_keeps_its_pool_alive():
    result = gpupool.Pool(1).apply_async(lambda: time.sleep(0.1) or 5)
    results = gpupool.Pool(1).imap(abs, [-1])
    gc.collect()
    assert (result.get(30), list(results)) == (5, [1])


def test_exit_with_a_pool_open_is_silent_and_leaves_nothing(script):
    done = script("""
        import os, time, gpupool
        def hold_locks():
            global locks
            locks = gpupool.Lock(), gpupool.Queue()
            return os.getpid(), os.getppid()
        pool, queue = gpupool.Pool(2), gpupool.Queue()
        print(*pool.broadcast(hold_locks)[0])
        pool.map_async(time.sleep, [1000] * 9)
    """)
    assert done.stderr == ""
    assert all_gone(map(int, done.stdout.split()))


def test_an_executor_finishes_its_work_at_exit(script, tmp_path):
    done = script("""
        import time, gpupool, helpers
        def submit(name):
            global executor
            executor = gpupool.ProcessPoolExecutor(1)
            for _ in range(3):
                executor.submit(lambda: time.sleep(0.1) or name).add_done_callback(
                    lambda future: helpers.note("done", future.result())
                )
        gpupool.Process(target=submit, args=("child",)).start()
        submit("parent")
    """)
    assert done.stderr == ""
    assert sorted(notes(tmp_path / "done")) == ["child"] * 3 + ["parent"] * 3


def test_a_forked_child_is_told_why_not_and_can_make_its_own_pool(script):
    source = """
        import os, sys, gpupool
        with gpupool.Pool(1) as pool:
            worker = pool.apply(os.getpid)
            if (child := os.fork()) == 0:
                try:
                    pool.apply(abs, (1,))
                except gpupool.Error as error:
                    print(error)
                with gpupool.Pool(1) as own:
                    print(own.apply(abs, (-2,)))
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            assert pool.apply(os.getpid) == worker
    """
    done = script(source, python_args=["-W", "ignore::DeprecationWarning"])
    assert "forked from" in done.stdout
    assert (done.stdout.split()[-1], done.stderr) == ("2", "")


def test_running_out_of_descriptors_at_any_point_is_a_clear_error(script):
    script("""
        import os, resource, gpupool
        with gpupool.Pool(1) as pool:
            pool.apply(int)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        hoard, failures = [], 0
        try:
            while True:
                hoard.append(os.dup(0))
        except OSError:
            pass
        while True:
            try:
                with gpupool.Pool(2) as pool:
                    assert pool.map(abs, [-1]) == [1]
                break
            except gpupool.WorkerStartError as error:
                assert isinstance(error, OSError) and "ulimit -n" in str(error), error
                failures += 1
                os.close(hoard.pop())
        assert failures > 5
    """)


def test_running_out_of_processes_is_a_clear_error(script, tmp_path):
    # Root ignores the limit, so the forkserver first becomes somebody else.
    (tmp_path / "no_more_processes.py").write_text(
        "import os, resource\n"
        "from gpupool._spawn import template\n"
        "real = template.find_thread_pools\n"
        "def restrict():\n"
        "    real()\n"
        "    os.getuid() or os.setuid(65534)\n"
        "    resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))\n"
        "template.find_thread_pools = restrict\n"
    )
    source = """
        import gpupool
        with gpupool.Pool(1, preload="no_more_processes") as pool:
            pool.apply(int)
    """
    assert "ulimit -u" in script(source, check=False).stderr


@pytest.mark.parametrize("kind", ["long", "unwritable"])
def test_tmpdir_does_not_matter(script, tmp_path, kind):
    long = tmp_path / ("x" * 200) / ("y" * 200)
    long.mkdir(parents=True)
    source = """
        import gpupool
        with gpupool.Pool(2) as pool:
            print(pool.map(len, [bytes(1 << 20)]))
    """
    assert script(source, env={"TMPDIR": str(long) if kind == "long" else "/proc"}).stdout == "[1048576]\n"
    assert not list(long.iterdir())


def test_an_idle_pool_is_never_woken():
    def wakes(pids):
        return [psutil.Process(pid).num_ctx_switches() for pid in pids]

    with gpupool.Pool(2) as pool:
        pids = [*pool.broadcast(os.getpid), pool.apply(os.getppid), pool._engine._driver.thread.native_id]
        assert wait_until(lambda: (before := wakes(pids), time.sleep(0.5), wakes(pids) == before)[2])
