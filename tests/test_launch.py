"""Forkservers and templates: what a worker starts with."""

import os
import resource
import sys

import psutil
import pytest
from helpers import need, notes

import gpupool
from gpupool._spawn import servers
from gpupool._spawn.cores import THREAD_VARIABLES, cgroup_quota, usable_cores


def in_worker(function, *args, **options):
    with gpupool.Pool(1, **options) as pool:
        return pool.apply(function, args)


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


def test_importing_starts_nothing_and_loads_no_dependency(script):
    script("""
        import os, sys, threading
        import gpupool
        assert not {"cloudpickle", "tblib", "tqdm", "pynvml", "threadpoolctl"} & sys.modules.keys()
        assert threading.active_count() == 1 and not open(f"/proc/self/task/{os.getpid()}/children").read()
        with gpupool.Pool(1) as pool:
            assert not pool.apply(lambda: {"numpy", "torch"} & sys.modules.keys())
        assert not {"numpy", "torch"} & sys.modules.keys()
    """)


def test_every_start_carries_the_parents_present_state(tmp_path, monkeypatch):
    def state():
        return (
            *(os.getenv("ADDED"), os.getenv("REMOVED"), os.getcwd(), sys.path, sys.argv, os.umask(0o022)),
            *(os.sched_getaffinity(0), resource.getrlimit(resource.RLIMIT_NOFILE)),
        )

    monkeypatch.setenv("REMOVED", "x")
    server = in_worker(os.getppid)
    monkeypatch.delenv("REMOVED")
    monkeypatch.setenv("ADDED", "y")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["new"])
    mask = os.umask(0o027)
    try:
        assert in_worker(state) == state()
    finally:
        os.umask(mask)
    assert in_worker(os.getppid) == server


def test_every_start_carries_the_parents_present_streams(script, tmp_path):
    done = script("""
        import os, gpupool
        gpupool.Pool(1).apply(print, ("first",))
        os.dup2(os.open("out", os.O_WRONLY | os.O_CREAT), 1)
        gpupool.Pool(1).apply(print, ("second",))
    """)
    assert (done.stdout, (tmp_path / "out").read_text()) == ("first\n", "second\n")


def test_a_template_imports_once_for_all_workers_and_later_pools(module, tmp_path):
    module("counted", f"import os\nopen({str(tmp_path / 'imports')!r}, 'a').write(os.getenv('MODE', 'none') + ' ')")
    gpupool.start(preload="counted", threads=1)
    for _ in range(2):
        with gpupool.Pool(3, preload=" counted ", threads=1) as pool:
            assert all(pool.broadcast(lambda: "counted" in sys.modules))
    in_worker(int, preload=["counted"], environ={"MODE": "fast"})
    assert notes(tmp_path / "imports") == ["none", "fast"]


def test_templates_are_keyed_on_what_imports_read_and_only_a_few_are_kept(monkeypatch):
    first = in_worker(os.getppid)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert in_worker(os.getppid) == first
    with gpupool.Pool(1, maxtasksperchild=1) as early:
        for n in range(6):
            monkeypatch.setenv("TORCH_SETTING", str(n))
            assert in_worker(os.getppid) != first
        assert early.map(abs, [-1, -2]) == [1, 2]
    assert len(servers._servers) <= 4


def test_no_worker_sees_stale_code(module):
    def version():
        import edited

        return edited.VERSION

    for text in "1", "22":
        module("edited", f"VERSION = {text}")
        assert in_worker(version, preload="edited") == in_worker(version) == int(text)


def test_a_preload_that_starts_a_thread_is_imported_in_each_worker(module):
    module(
        "threaded",
        "import threading, time\nt = threading.Thread(target=time.sleep, args=(99,), daemon=True)\nt.start()",
    )
    with pytest.warns(RuntimeWarning, match="importing threaded starts a thread") as said:
        for _ in range(2):
            assert in_worker(lambda: sys.modules["threaded"].t.is_alive(), preload="threaded")
    assert len(said) == 1


def test_there_is_no_listening_socket_named_file_or_semaphore():
    before = set(os.listdir("/dev/shm"))
    with gpupool.Pool(1) as pool:
        pool.apply(len, (bytes(1 << 20),))
        family = [psutil.Process(pid) for pid in (pool.apply(os.getpid), pool.apply(os.getppid))]
        assert not [c for process in family for c in process.net_connections("all") if c.laddr]
        assert not [m for process in family for m in process.memory_maps() if m.path.startswith("/dev/shm")]
    assert not {name for name in set(os.listdir("/dev/shm")) - before if "gpupool" in name}


def blas_threads():
    import numpy  # noqa: F401
    import threadpoolctl

    return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}


def test_threads_are_shared_out_unless_the_user_set_them(monkeypatch):
    need("numpy")
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    cores = usable_cores()
    with gpupool.Pool() as pool:
        assert pool.broadcast(blas_threads) == [{1}] * cores
    assert in_worker(blas_threads) == {cores}
    assert in_worker(blas_threads, threads="1") == {1}
    unlimited = {min(len(os.sched_getaffinity(0)), 64)}  # the most that NumPy's OpenBLAS uses
    limits = THREAD_VARIABLES
    process = gpupool.Process(target=lambda: sys.exit(blas_threads() != unlimited or any(map(os.getenv, limits))))
    process.start()
    process.join()
    assert process.exitcode == 0
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert in_worker(blas_threads, threads=1) == {min(2, cores)}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/j", {"cpu,cpuacct/j/cpu.cfs_quota_us": "200", "cpu,cpuacct/j/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu,cpuacct:/j", {"cpuacct,cpu/cpu.cfs_quota_us": "300", "cpuacct,cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpuacct,cpu:/j", {"cpu/j/cpu.cfs_quota_us": "50", "cpu/j/cpu.cfs_period_us": "100"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
    ],
)
def test_cgroup_quotas_count(tmp_path, membership, files, cores):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(str(tmp_path), str(tmp_path / "membership")) == cores


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"backend": "tensorflow"}, ValueError, "'tensorflow' is not known.*'torch'"),
        ({"devices": 2}, ValueError, r"count or an index.*\[2\].*range\(2\)"),
        ({"devices": "2"}, ValueError, "count or an index"),
        ({"devices": [0, "left"]}, ValueError, "'left' names no GPU.*'cuda:1'"),
        ({"devices": [-1]}, ValueError, "names no GPU"),
        ({"devices": []}, gpupool.DeviceError, "names no GPU"),
        ({"devices": "inherit", "devices_per_worker": 2}, ValueError, "no meaning"),
        ({"workers_per_device": 0}, ValueError, "workers_per_device=0.*at least 1"),
        ({"gpu_memory": 4}, ValueError, "gpu_memory=4.*4GiB"),
        ({"gpu_memory": "lots"}, ValueError, "fraction"),
        ({"threads": 1.5}, ValueError, "threads=1.5"),
        ({"preload": "no_such_module"}, ModuleNotFoundError, "no_such_module"),
        ({"environ": {"A": None}}, ValueError, "'A'"),
        ({"environ": {"CUDA_VISIBLE_DEVICES": "0"}}, ValueError, "devices="),
        ({"seed": -1}, ValueError, "seed=-1"),
        ({"serializer": "json"}, ValueError, "'cloudpickle' or 'dill'"),
        ({"task_timeout": 0}, ValueError, "task_timeout=0"),
        ({"task_timeout": "5 parsecs"}, ValueError, "5 parsecs"),
        ({"retries": True}, TypeError, "retries=True"),
        ({"device": "cpu"}, TypeError, "Did you mean 'devices'"),
        ({"timeout": 3}, TypeError, "'task_timeout'"),
        ({"checkpoint": "job.db"}, TypeError, "a pool's `map`"),
        ({"processes": 0}, ValueError, "processes=0"),
        ({"initializer": 1}, TypeError, "callable"),
    ],
)
def test_a_bad_option_fails_at_once_and_says_what_is_accepted(options, error, text):
    with pytest.raises(error, match=text):
        gpupool.Pool(**options)
