"""Standing in for `multiprocessing`: its names, primitives, Process, executor and `install`."""

import asyncio
import concurrent.futures
import contextlib
import functools
import io
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.pool
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from helpers import note, notes, wait_until

import gpupool


def run_to_end(process):
    process.start()
    process.join(60)
    return process.exitcode


def test_contexts_are_real_and_stay_gpupool():
    assert set(multiprocessing.__all__) <= set(gpupool.__all__)
    gpupool.set_start_method("spawn")
    context = gpupool.get_context(" Spawn ", environ={"MARK": "set"})
    assert isinstance(context, multiprocessing.context.BaseContext)
    assert context.get_start_method() == gpupool.get_start_method() == "gpupool"
    assert multiprocessing.get_context("gpupool") is gpupool.get_context("fork")
    with pytest.raises(ValueError, match="cannot find context"):
        gpupool.get_context("thread")

    class Derived(context.Process):
        def run(self):
            sys.exit(len(os.environ["MARK"]))

    assert run_to_end(Derived()) == 3
    with context.Pool(1) as pool, concurrent.futures.ProcessPoolExecutor(1, context) as standard:
        assert pool.apply(os.getenv, ("MARK",)) == standard.submit(lambda: os.getenv("MARK")).result() == "set"
        with pytest.raises(gpupool.SerializationError):
            standard.submit(id, threading.Lock()).result(60)
    with multiprocessing.pool.Pool(1, context=context) as standard_pool:
        assert standard_pool.map(lambda name: os.getenv(name), ["MARK"]) == ["set"]


def test_a_process_has_the_standard_life():
    process = gpupool.Process(target=time.sleep, args=(100,), name="sleeper", daemon=True)
    assert (process.pid, process.exitcode, process.is_alive()) == (None, None, False)
    process.start()
    process.join(0.01)
    assert process.is_alive()
    assert process in multiprocessing.active_children()
    assert not multiprocessing.connection.wait([process.sentinel], 0)
    process.terminate()
    assert multiprocessing.connection.wait([process.sentinel], 60)
    assert process.exitcode == -signal.SIGTERM
    process.close()
    assert [run_to_end(gpupool.Process(target=f)) for f in (int, lambda: sys.exit(4), lambda: 1 / 0)] == [0, 4, 1]


def test_a_process_knows_its_parent_and_joins_its_group():
    def report(queue):
        queue.put((gpupool.current_process().name, gpupool.parent_process().pid, os.getpgid(0)))

    queue = gpupool.SimpleQueue()
    run_to_end(gpupool.Process(target=report, args=(queue,), name="kid"))
    assert queue.get() == ("kid", os.getpid(), os.getpgid(0))


def test_a_pipe_reaches_end_of_file_when_the_child_closes_it():
    ours, theirs = gpupool.Pipe()
    process = gpupool.Process(target=lambda end: (end.close(), time.sleep(100)), args=(theirs,))
    process.start()
    del theirs
    with ours, pytest.raises(EOFError):
        ours.recv()
    process.kill()
    process.join()


def test_a_lone_argument_without_its_tuple_is_explained_by_every_face():
    for face in gpupool.Pool, gpupool.ProcessPoolExecutor, functools.partial(gpupool.Service, list):
        with pytest.raises(TypeError, match=r"initargs must be a tuple, not int.*initargs=\(value,\)"):
            face(1, initializer=abs, initargs=3)
    with gpupool.Pool(1, None, None) as pool:  # as the standard one allows
        for call in pool.apply, pool.apply_async, pool.broadcast, functools.partial(gpupool.Process, None):
            with pytest.raises(TypeError, match="args must be a tuple, not int"):
                call(abs, args=-3)
        assert pool.apply(abs, iter([-3])) == 3


def test_a_process_argument_that_cannot_cross_fails_in_start():
    with pytest.raises(gpupool.SerializationError, match="Cannot send guard"):
        gpupool.Process(target=lambda guard: None, args=(threading.Lock(),)).start()


def test_arguments_live_until_the_child_has_them():
    process = gpupool.Process(target=lambda lock, n: sys.exit(n.value), args=(gpupool.Lock(), gpupool.Value("i", 9)))
    process.start()
    reuse = gpupool.Value("i", 1)
    process.join()
    assert (process.exitcode, reuse.value) == (9, 1)


def test_primitives_reach_tasks_as_arguments_captures_and_globals(script):
    done = script("""
        import gpupool as mp
        class Item:
            def double(self): return 2
        total, results, go = mp.Value("i", 0), mp.JoinableQueue(), mp.Event()
        def main():
            lock, array, (near, far) = mp.Lock(), mp.Array("d", 40), mp.Pipe()
            def task(i, shared, barrier):
                go.wait()
                with lock:
                    total.value += 1
                array[i] = shared[i] = i
                if i < 2:
                    barrier.wait(60)
                    results.put((Item(), lambda: i))
                if i == 0:
                    shared["item"] = Item()
                    far.send(Item)
            with mp.Manager() as manager, mp.Pool(2) as pool:
                shared, barrier = manager.dict(), mp.Barrier(2)
                pending = pool.starmap_async(task, [(i, shared, barrier) for i in range(40)])
                go.set()
                pending.get()
                assert (total.value, array[39], len(shared), type(shared["item"])) == (40, 39, 41, Item)
                assert near.recv() is Item
                got = results.get(), results.get()
                assert {(type(item), get()) for item, get in got} == {(Item, 0), (Item, 1)}
        main()
    """)
    assert done.stderr == ""


def test_a_queue_carries_a_class_to_a_sibling_that_has_never_seen_it(script):
    script("""
        import sys, gpupool as mp
        FACTOR = 3
        class Job:
            def run(self): return FACTOR
        queue = mp.Queue()
        consumer = mp.Process(target=lambda: sys.exit(queue.get().run()))
        consumer.start()
        mp.Process(target=lambda: queue.put(Job())).start()
        consumer.join()
        assert consumer.exitcode == 3
    """)


def test_thousands_of_queued_tasks_can_hold_one_queue(script):
    script("""
        import resource, gpupool
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        queue = gpupool.Queue()
        with gpupool.Pool(2) as pool:
            results = [pool.apply_async(lambda q: q.empty(), (queue,)) for _ in range(2000)]
            assert all(result.get() for result in results)
    """)


@pytest.mark.parametrize("kind", ["Lock", "Queue", "Event"])
def test_a_fork_context_primitive_gets_an_error_with_the_fix(kind):
    primitive = getattr(multiprocessing.get_context("fork"), kind)()
    with gpupool.Pool(1) as pool, pytest.raises(gpupool.SerializationError, match=r"gpupool\.Lock.*gpupool\.install"):
        pool.apply(id, (primitive,))


def test_workers_may_have_children_of_their_own():
    def nested():
        with gpupool.Pool(1) as inner, multiprocessing.get_context("fork").Pool(1) as forked:
            return inner.apply(lambda: 1), forked.apply(abs, (-2,)), run_to_end(gpupool.Process(target=int))

    with gpupool.Pool(1) as pool:
        assert pool.apply(nested) == (1, 2, 0)


def test_the_executor_lives_on_after_a_death_and_works_with_asyncio():
    async def main(executor):
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(executor, lambda x: x * x, i) for i in range(5)))

    with gpupool.ProcessPoolExecutor(2, task_timeout=60) as executor:
        with pytest.raises(concurrent.futures.process.BrokenProcessPool):
            executor.submit(os._exit, 1).result()
        assert asyncio.run(main(executor)) == [0, 1, 4, 9, 16]
        assert list(executor.map(pow, [2, 3], [3, 2, 1])) == [8, 9]
        assert list(executor.map(abs, iter(range(50)), buffersize=2)) == list(range(50))
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_cancelled_futures_never_run(tmp_path):
    with gpupool.ProcessPoolExecutor(1) as executor:
        gate = executor.submit(wait_until, lambda: notes(tmp_path / "go"))
        futures = [executor.submit(note, tmp_path / "ran", i) for i in range(4)]
        mapped = executor.map(note, [tmp_path / "ran"], ["mapped"], timeout=0.01)
        assert futures[1].cancel()
        with pytest.raises(concurrent.futures.TimeoutError):
            next(mapped)
        note(tmp_path / "go", 1)
    assert gate.result()
    assert notes(tmp_path / "ran") == ["0", "2", "3"]


@contextlib.contextmanager
def logging_to_text(name):
    text, logger = io.StringIO(), logging.getLogger(name)
    logger.addHandler(handler := logging.StreamHandler(text))
    try:
        yield logger, text
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def test_log_records_reach_the_parents_handlers_at_its_levels():
    def log(word):
        logging.getLogger("app.part").debug("debug %s", word)
        try:
            raise KeyError(threading.Lock())
        except KeyError:
            logging.getLogger("app.part").info("info %s", word, exc_info=True, extra={"lock": threading.Lock()})

    with gpupool.Pool(1) as pool, logging_to_text("app") as (logger, text):
        for level in logging.WARNING, logging.INFO, logging.DEBUG:
            pool.apply(int)
            logger.setLevel(level)
            pool.apply(log, (level,))
        run_to_end(gpupool.Process(target=log, args=("child",)))
    lines = [line for line in text.getvalue().splitlines() if line.startswith(("debug", "info"))]
    assert lines == ["info 20", "debug 10", "info 10", "debug child", "info child"]
    assert text.getvalue().count("KeyError: <unlocked") == 3


def test_a_handler_that_a_module_adds_on_both_sides_prints_once(script, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import logging\nlog = logging.getLogger('chatty')\nlog.addHandler(logging.StreamHandler())\n"
        "log.propagate = False\ndef talk(): log.warning('hello'); logging.warning('root')\n"
    )
    done = script("""
        import logging, chatty, gpupool
        logging.basicConfig(format="parent %(message)s")
        gpupool.Pool(1).apply(chatty.talk)
    """)
    assert done.stderr == "hello\nparent root\n"


def test_printing_follows_a_redirected_stream():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        with gpupool.Pool(1) as pool:
            pool.apply(print, ("naïve",), {"end": "!"})
        run_to_end(gpupool.Process(target=print, args=("child",)))
    assert text.getvalue() == "naïve!child\n"


def test_install_takes_over_all_but_an_explicit_fork(script):
    done = script("""
        import concurrent.futures, multiprocessing as mp, multiprocessing.managers, os, sys
        from multiprocessing import Pool, Process, Queue
        early = mp.get_context("spawn")
        import gpupool
        gpupool.install(environ={"MARK": "1"})
        class Thing: ...
        def report(queue): queue.put((os.getenv("MARK"), Thing()))
        for context in mp, early, mp.get_context("forkserver"):
            queue = context.Queue()
            context.Process(target=lambda: report(queue)).start()
            assert queue.get()[0] == "1"
            with context.Pool(1) as pool:
                assert isinstance(pool, gpupool.Pool) and pool.apply(lambda: os.getenv("MARK")) == "1"
        with mp.Pool(1) as pool, Pool(1) as other:
            assert pool.apply(lambda: mp.Pool(1).apply(lambda: mp.get_start_method())) == "gpupool"
            assert other.apply(os.getenv, ("MARK",)) == "1"
        with concurrent.futures.ProcessPoolExecutor(1) as executor:
            assert executor.submit(lambda: os.getenv("MARK")).result() == "1"
            total = mp.Value("i", 4)
            assert executor.submit(lambda: total.value).result() == 4
        with concurrent.futures.ProcessPoolExecutor(1, mp.get_context("fork")) as executor:
            assert executor.submit(os.getppid).result() == os.getpid()
        class Custom(multiprocessing.managers.SyncManager): ...
        with Custom() as manager:
            assert type(manager.list([Thing()])[0]) is Thing
        with mp.get_context("fork").Pool(1) as pool:
            assert pool.apply(os.getppid) == os.getpid()
        mp.set_start_method("spawn", force=True)
        assert mp.get_start_method() == "gpupool"
    """)
    assert done.stderr == ""


PROGRAMS = {
    "facts": "import sys; print(__name__, __file__, sys.argv, sys.path[0], __spec__ and __spec__.name, dir())",
    "exit code": "import sys; sys.exit(7)",
    "exit text": "raise SystemExit('why')",
    "exception": "def f():\n    1 / 0\nf()",
    "syntax": "def (",
    "interrupt": "raise KeyboardInterrupt",
    "atexit": "import atexit\nx = 5\natexit.register(lambda: print(x))",
}


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]])
@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_run_gives_what_plain_python_gives(tmp_path, source, how):
    (tmp_path / "program.py").write_text(source)

    def outcome(*prefix):
        command = [sys.executable, *prefix, *how, "-m", "--threads", "x"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    assert outcome("-m", "gpupool", "run") == outcome()


def test_run_takes_worker_options_and_names_a_bad_one(script):
    source = """
        import multiprocessing, os
        print(multiprocessing.Pool(1).apply(lambda: os.environ["OMP_NUM_THREADS"]))
    """
    assert script(source, python_args=["-m", "gpupool", "run", "--threads", "3"]).stdout == "3\n"
    refused = script(source, python_args=["-m", "gpupool", "run", "--threads", "many"], check=False)
    assert refused.returncode == 2
    assert "threads='many'" in refused.stderr


def test_a_context_keeps_its_preloads_when_it_crosses():
    context = gpupool.get_context(environ={"ORIGIN": "context"})
    assert "gpupool" in context.get_all_start_methods()
    context.set_forkserver_preload(["__main__", "wave", "no_such_module"])

    def nest(context):
        with context.Pool(1) as inner:
            return inner.apply(lambda: ("wave" in sys.modules, os.environ["ORIGIN"]))

    with gpupool.Pool(1) as pool:
        assert pool.apply(nest, (context,)) == (True, "context")
        assert repr(pool) == "<gpupool.Pool of 1 workers>"
    assert repr(pool) == "<gpupool.Pool of 1 workers, closed>"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Process.interrupt is new in Python 3.14")
def test_a_process_can_be_interrupted():
    def wait(ready):
        try:
            ready.set()
            time.sleep(60)
        except KeyboardInterrupt:
            sys.exit(7)

    ready = gpupool.Event()
    process = gpupool.Process(target=wait, args=(ready,))
    process.start()
    assert ready.wait(60)
    process.interrupt()
    process.join(60)
    assert process.exitcode == 7


def test_run_reports_a_missing_script_as_python_does(tmp_path):
    ours, python = (
        subprocess.run([sys.executable, *how, "absent.py"], cwd=tmp_path, capture_output=True, text=True)
        for how in (["-m", "gpupool", "run"], [])
    )
    assert (ours.returncode, ours.stderr.partition(": ")[2]) == (python.returncode, python.stderr.partition(": ")[2])
