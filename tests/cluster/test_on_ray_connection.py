"""Connecting, and ending. Each test is a script, since a process has one connection to Ray."""

import os
import pathlib
import re
import signal

import isolation
import pytest
from helpers import is_running, wait_until

__test__ = isolation.is_inside()


@pytest.fixture(autouse=True)
def _isolated():
    isolation.require()


def test_a_cluster_that_cannot_be_reached(script):
    source = """
        import http.server, socket, threading, gpupool, ray

        closed = socket.socket()
        closed.bind(("127.0.0.1", 0))
        web = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
        threading.Thread(target=web.serve_forever, daemon=True).start()
        for port in closed.getsockname()[1], web.server_port:
            try:
                gpupool.Pool(address=f"127.0.0.1:{port}")
            except ConnectionError as error:
                print(isinstance(error, gpupool.Error), error)
        assert not ray.is_initialized()
    """
    shown = script(source).stdout
    assert shown.count("True The Ray cluster at '127.0.0.1:") == 2
    assert "Connection refused" in shown
    assert "is not Ray's head" in shown


def test_a_machine_that_is_no_node(script, cluster):
    source = """
        import sys, gpupool, ray, psutil

        psutil.pids = lambda: []  # Ray finds this machine's nodes among its processes
        gpupool.Pool(address=sys.argv[1])
    """
    assert "this machine is not one of its nodes" in script(source, cluster.address, check=False).stderr


def test_the_users_connection_is_reused_and_left_open(script, cluster):
    source = """
        import sys, time, gpupool, ray

        ray.init(sys.argv[1])
        job = ray.get_runtime_context().get_job_id()
        with gpupool.Pool(1, address="auto") as pool:
            assert pool.apply(abs, (-1,)) == 1
        assert ray.is_initialized() and ray.get_runtime_context().get_job_id() == job
        assert ray.get(ray.put(5)) == 5
        try:
            gpupool.Pool(address="127.0.0.1:1")
        except ValueError as error:
            print(error)

        pool = gpupool.Pool(1, address=sys.argv[1])
        pool.apply(abs, (1,))
        result = pool.apply_async(time.sleep, (100,))
        time.sleep(0.2)
        ray.shutdown()
        try:
            result.get(60)
        except gpupool.WorkerStartError as error:
            print(error)
        pool.terminate()
        assert not ray.is_initialized()
    """
    shown = script(source, cluster.address).stdout
    assert "this process is connected to the Ray cluster at" in shown
    assert "connection to Ray was shut down" in shown


def test_shutting_ray_down_under_a_busy_pool(script, cluster):
    """Ray ends the process if, in the last moments of its shutdown, another thread calls it or drops a reference."""
    source = """
        import sys, threading, time, gpupool, ray

        def delete_slowly(worker, name):
            if name == "core_worker":  # which has just been shut down
                dropper = threading.Thread(target=handles.clear)
                dropper.start()
                dropper.join()
                time.sleep(1.5)  # the pool looks at its connection every second
                print("slowed")
            object.__delattr__(worker, name)

        def keep_busy():
            try:
                while True:
                    pool.map(len, [b"", bytes(1 << 20)])
            except gpupool.WorkerStartError as error:
                print(error)

        ray.init(sys.argv[1])
        with gpupool.Pool(2, address="auto") as pool:
            handles = [gpupool.share(bytes(1 << 20))]
            pool.apply(type, handles)
            thread = threading.Thread(target=keep_busy)
            thread.start()
            ray._private.worker.Worker.__delattr__ = delete_slowly
            ray.shutdown()
            thread.join()
        assert not ray.is_initialized()
    """
    shown = script(source, cluster.address).stdout
    assert "slowed" in shown
    assert "connection to Ray was shut down" in shown


def test_gpupool_missing_on_a_node(script, cluster, tmp_path):
    (tmp_path / "node").mkdir()
    (tmp_path / "node" / "sitecustomize.py").write_text("import sys; sys.modules['gpupool'] = None")
    source = """
        import os, sys, gpupool, ray

        ray.init(sys.argv[1], runtime_env={"env_vars": {"PYTHONPATH": os.path.abspath("node")}})
        try:
            gpupool.Pool(1, address="auto").apply(abs, (1,))
        except gpupool.WorkerStartError as error:
            print(error)
    """
    shown = script(source, cluster.address).stdout
    assert "gpupool cannot be imported on node 127.0.0.1" in shown
    assert "Install the same gpupool" in shown


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_no_worker_outlives_its_script(script, cluster, tmp_path, ending):
    (tmp_path / "neighbour.py").write_text("import os\ndef pid(): return os.getpid()")
    source = """
        import signal, sys, time, gpupool, neighbour

        pool = gpupool.Pool(1, address="auto")
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        print(pool.apply(neighbour.pid), flush=True)
        pool.apply_async(time.sleep, (100,)).wait(0.2 if sys.argv[1] == "exit" else 100)
    """
    with script(source, ending, popen=True) as process:
        worker = int(process.stdout.readline())
        if ending == "kill":
            os.kill(process.pid, signal.SIGKILL)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (0 if ending == "exit" else -9, False), errors
    assert wait_until(lambda: not is_running(worker), 60)


def test_the_examples_in_the_docs(script, cluster):
    page = pathlib.Path(__file__).parents[2] / "docs" / "clusters.md"
    [example] = re.findall(r"^```py\n(import gpupool\n.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert script(example).stdout.splitlines()[-1] == "[0, 10, 20, 30]"
