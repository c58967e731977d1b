"""Scripts that run in odd surroundings, and the processes that their tasks leave behind."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from helpers import comes_true, is_running, wait_until

import gpupool

EVERY_FACE = """
with gpupool.Pool(1, print, ("up",), preload=["this"]) as pool:
    assert pool.apply(len, (bytes(1 << 20),)) == 1 << 20
with gpupool.ProcessPoolExecutor(1) as executor:
    assert executor.submit(abs, -1).result() == 1
queue = gpupool.Queue()
process = gpupool.Process(target=lambda: (print("up"), queue.put(1)))
process.start()
assert queue.get(timeout=60) == 1
process.join()
assert process.exitcode == 0
"""


def run(tmp_path, before="", *, shell="", body=EVERY_FACE, **how):
    source = f"import os, signal, sys, gpupool\n{before}\n{textwrap.dedent(body)}"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = ["sh", "-c", f'exec "$@" {shell}', "sh", sys.executable, "-c", source]
    how = {"stdout": subprocess.DEVNULL, "env": environment | how.pop("env", {}), **how}
    done = subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, timeout=100, **how)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("shell", [">&-", "<&- >&- 2>&-"])
def test_a_script_may_start_with_streams_closed(tmp_path, shell):
    run(tmp_path, shell=shell)


def test_a_file_that_gets_the_number_of_a_closed_stream_is_not_printed_to(tmp_path):
    run(tmp_path, "data = open('data', 'w'); assert data.fileno() == 1", shell=">&-")
    assert (tmp_path / "data").read_text() == ""


def test_a_script_may_close_its_descriptors_itself(tmp_path):
    run(tmp_path, "os.close(0); os.close(1)")


def test_a_pipe_with_no_reader_fails_only_a_task_that_keeps_printing(tmp_path):
    keeps_printing = """
with gpupool.Pool(1) as pool:
    result = pool.apply_async(lambda: [print("x" * 99) for _ in range(10_000)])
    try:
        sys.exit(f"it returned {len(result.get())} items")
    except BrokenPipeError:
        pass
"""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as broken:
        run(tmp_path, body=EVERY_FACE + keeps_printing, stdout=broken)


def test_sigchld_may_be_ignored(tmp_path):
    run(tmp_path, "signal.signal(signal.SIGCHLD, signal.SIG_IGN)")


def test_the_path_and_the_environment_may_be_too_large_for_an_exec(tmp_path, eight_gpus):
    before = """
sys.path += [f"/{'x' * 100}/{i}" for i in range(1500)]
os.environ.update({f"PART_{i}": "x" * 100_000 for i in range(30)}, WHOLE="x" * 200_000)
with gpupool.Pool(1) as pool:
    assert pool.apply(lambda: (sys.path, len(os.environ["WHOLE"] + os.environ["PART_29"]))) == (sys.path, 300_000)
"""
    run(tmp_path, before, body="gpupool.Lock()")


def test_managers_and_descriptors_in_queues_work_under_a_long_tmpdir(tmp_path):
    (long := tmp_path / ("t" * 120)).mkdir()
    body = """
        with gpupool.Manager() as manager:
            assert manager.dict(a=1)["a"] == 1
        queue, (near, far) = gpupool.SimpleQueue(), gpupool.Pipe()
        process = gpupool.Process(target=lambda: queue.get().send(2))
        process.start()
        queue.put(far)
        assert near.recv() == 2
    """
    run(tmp_path, body=body, env={"TMPDIR": str(long)})


def test_shared_memory_is_not_bound_by_the_limit_on_file_size(tmp_path):
    body = """
        import resource
        from gpupool._shm.block import Block
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        block = Block(1 << 20)
        with gpupool.Pool(1) as pool:
            assert pool.apply(lambda data: data, (bytes(1 << 22),)) == bytes(1 << 22)
            pool.apply(lambda block: block.view.__setitem__(-1, 7), (block,))
        assert block.view[-1] == 7
    """
    run(tmp_path, body=body, env={"PYTHONDONTWRITEBYTECODE": "1"})


@pytest.mark.parametrize("primitive", ["Lock", "Event", "Semaphore"])
def test_a_terminated_script_leaves_no_semaphore_and_no_warning(script, primitive):
    source = f"""
        import signal, gpupool
        held = gpupool.{primitive}()
        print(getattr(held, "_flag", held)._semlock.name, flush=True)
        signal.pause()
    """
    with script(source, popen=True) as process:
        name = process.stdout.readline().strip()
        process.terminate()
        assert process.communicate(timeout=60)[1] == ""
    assert not os.path.exists(f"/dev/shm/sem.{name[1:]}")


def test_the_standard_queues_are_not_patched_until_a_lock_is_made(script):
    script("""
        import multiprocessing.queues, gpupool
        put = multiprocessing.queues.Queue.put
        gpupool.start()
        with gpupool.Pool(1) as pool:
            assert not pool.apply(lambda: hasattr(multiprocessing.queues.Queue.put, "__wrapped__"))
        assert multiprocessing.queues.Queue.put is put
    """)


def start_daemon():
    """Start a process with no parent, in a session and an environment of its own."""
    command = ["sh", "-c", "sleep 100 >/dev/null 2>&1 & echo $!"]
    return int(subprocess.check_output(command, start_new_session=True, env={"PATH": os.defpath}))


@pytest.mark.parametrize("ending", ["crash", "terminate", "close", "forkserver killed"])
def test_a_daemon_that_a_task_started_ends_with_its_worker_and_no_sooner(ending):
    apart = {"OWN_FORKSERVER": "1"} if ending == "forkserver killed" else {}
    with gpupool.Pool(1) as pool, gpupool.Pool(1, environ=apart) as other:
        mine, others = pool.apply(start_daemon), other.apply(start_daemon)
        if ending == "crash":
            with pytest.raises(gpupool.WorkerDiedError):
                pool.apply(os._exit, (1,))
        elif ending == "forkserver killed":
            os.kill(pool.apply(os.getppid), signal.SIGKILL)
        else:
            getattr(pool, ending)()
            pool.join()
        wait_until(lambda: not is_running(mine))
        assert is_running(others)


def test_a_process_may_leave_a_daemon_running():
    pid = gpupool.RawValue("i")
    with gpupool.Pool(1) as pool:
        process = gpupool.Process(target=lambda: setattr(pid, "value", start_daemon()))
        process.start()
        process.join()
        pool.apply(int)
    try:
        assert not comes_true(lambda: not is_running(pid.value), 0.3)
    finally:
        os.kill(pid.value, signal.SIGKILL)


def test_the_working_directory_may_have_been_deleted(script):
    script("""
        import os, sys, gpupool
        sys.path.insert(0, "")
        os.mkdir("gone"); os.chdir("gone"); os.rmdir("../gone")
        with gpupool.Pool(1) as pool:
            assert pool.apply(lambda: 1) == 1
    """)


def test_the_path_may_be_longer_than_a_whole_command_line(script):
    script("""
        import sys, gpupool
        sys.path += [f"/nowhere/{'x' * 200}/{n}" for n in range(12_000)]
        with gpupool.Pool(1) as pool:
            assert pool.apply(lambda: len(sys.path)) == len(sys.path)
    """)


def test_files_with_standard_names_in_the_current_folder(script, tmp_path):
    (tmp_path / "data").mkdir()
    for name in "json", "random", "signal":
        (tmp_path / "data" / f"{name}.py").write_text("raise SystemExit('the wrong one')")
    done = script("""
        import os, gpupool
        os.chdir("data")
        with gpupool.Pool(1) as pool, gpupool.Lock():
            assert pool.apply(abs, (-1,)) == 1
    """)
    assert done.stderr == ""


def test_workers_run_the_parents_gpupool_when_the_path_leads_to_another(script, tmp_path):
    for copy in "first", "second":
        shutil.copytree(os.path.dirname(gpupool.__file__), tmp_path / copy / "gpupool")
    script("""
        import sys
        sys.path.insert(0, "first")
        import gpupool
        sys.path[0] = "second"
        gpupool.install()
        with gpupool.Pool(1) as pool:
            assert "first" in pool.apply(lambda: gpupool.__file__)
    """)


def test_a_parents_name_that_is_cut_in_mid_character(script):
    script("""
        import os, pathlib, signal, gpupool
        pathlib.Path("/proc/self/comm").write_bytes("обучение.py".encode()[:15])
        signal.signal(signal.SIGUSR1, lambda *_: None)
        with gpupool.Pool(1) as pool:
            assert pool.apply(signal.raise_signal, (signal.SIGUSR1,)) is None
    """)


def test_a_folder_runs_in_isolated_mode(tmp_path):
    (tmp_path / "__main__.py").write_text("print('ran')")
    assert subprocess.check_output([sys.executable, "-I", "-m", "gpupool", "run", tmp_path]) == b"ran\n"


def test_a_start_that_ends_the_worker_is_described_once():
    with gpupool.Pool(1, os._exit, (3,)) as pool, pytest.raises(gpupool.WorkerStartError) as caught:
        pool.apply(int)
    assert str(caught.value).count("[worker 0") == 1 and "traceback" not in str(caught.value)
