"""What is particular to workers on a cluster. tests/test_pool.py has what they share with local ones."""

import ctypes
import logging
import os
import time

import isolation
import pytest
import simcuda
from helpers import is_running, need, note, notes, wait_until

import gpupool

__test__ = isolation.is_inside()


@pytest.fixture
def make(cluster):
    return lambda *args, **keywords: gpupool.Pool(*args, address=cluster.address, **keywords)


def place():
    return os.environ["NODE"], gpupool.current_worker().gpus


def test_each_gpu_gets_a_worker_and_so_does_its_replacement(make):
    def look():
        started = simcuda.is_started()
        return *place(), tuple(simcuda.physical_gpus()), started, gpupool.current_device(), simcuda.memory_fraction

    with make(backend=simcuda.SimBackend, gpu_memory=0.5) as pool:
        seen = pool.broadcast(look)
        assert sorted(row[:2] for row in seen) == [("head", ("0",)), ("head", ("1",)), ("other", ("0",))]
        assert len({row[2] for row in seen if row[0] == "head"}) == 2
        assert {(len(row[2]), *row[3:]) for row in seen} == {(1, True, ("sim", 0), 0.5)}
        with pytest.raises(gpupool.DeviceError):
            pool.apply(simcuda.spoil)
        assert pool.broadcast(look) == seen


def test_workers_per_device_is_a_fractional_request(make):
    ray = need("ray")
    with make(2, workers_per_device=4) as pool:
        assert [len(gpus) for _, gpus in pool.broadcast(place)] == [1, 1]
        assert wait_until(lambda: ray.available_resources().get("GPU") == 2.5)
    assert wait_until(lambda: ray.available_resources().get("GPU") == 3)


def test_several_gpus_for_a_worker_or_none(make):
    with make(devices_per_worker=2) as pool:
        [(node, gpus)] = pool.broadcast(place)
        assert (node, sorted(gpus), pool.apply(lambda: os.environ["OMP_NUM_THREADS"])) == ("head", ["0", "1"], "2")
    with make(1, devices="cpu") as pool:
        assert pool.apply(lambda: (place()[1], simcuda.physical_gpus())) == ((), [])
    with pytest.raises(gpupool.DeviceError, match="needs a node with that many"):
        make(devices_per_worker=3)


def test_backends_settings_and_output_belong_to_the_users_process(make, monkeypatch, capsys, caplog):
    class Carrier(gpupool.Backend):
        name, module = "carrier", "json"

        def capture_settings(self):
            return os.getpid()

        def apply_settings(self, settings):
            os.environ["CAPTURED_IN"] = str(settings)

    def task():
        print("printed there")
        logging.getLogger("far").info("logged there")
        return int(os.environ["CAPTURED_IN"]), os.environ["GIVEN"], os.getcwd()

    gpupool._registry.known()
    monkeypatch.setitem(gpupool._registry._backends, "carrier", Carrier())
    with make(1, environ={"GIVEN": "yes"}) as pool:
        assert pool.apply(task) == (os.getpid(), "yes", os.getcwd())
        with caplog.at_level(logging.INFO, "far"):
            pool.apply(task)
    assert capsys.readouterr().out.count("printed there") == 2
    assert caplog.messages.count("logged there") == 1


def test_a_crash_in_a_batch_costs_one_task_and_nothing_runs_twice(make, tmp_path):
    def task(x):
        note(tmp_path / "ran", x)
        if x % 1000 == 700:
            ctypes.string_at(0)
        if x % 1000 == 300:
            time.sleep(0.2)  # long enough for the rest of its batch to be taken back
        return [x]

    with make(2) as pool:
        results = pool.map(task, range(4000), return_exceptions=True)
    assert sorted(map(int, notes(tmp_path / "ran"))) == list(range(4000))
    assert [x for x, result in enumerate(results) if result != [x]] == [700, 1700, 2700, 3700]
    death = results[700]
    assert (death.exitcode, death.task_index, len(death.gpus)) == (-11, 700, 1)
    assert "in task" in death.stack
    assert "on node 127.0.0.1" in str(death)


def test_what_cannot_leave_a_machine_fails_only_its_task(make):
    lock, (ours, theirs) = gpupool.Lock(), gpupool.Pipe()
    with make(1) as pool, ours, theirs:
        for local in lock, theirs:
            with pytest.raises(gpupool.SerializationError, match="cannot leave"):
                pool.apply(repr, (local,))
            with pytest.raises(gpupool.SerializationError, match="cannot leave"):
                pool.apply(lambda handle: repr(handle.get()), (gpupool.share([local]),))
        with pytest.raises(gpupool.SerializationError, match="cannot leave"):
            pool.apply(lambda: gpupool.Pipe())
        assert pool.apply(abs, (-1,)) == 1
    with pytest.raises(gpupool.SerializationError, match="cannot leave"):
        make(1, repr, (lock,))


def test_large_data_crosses_without_descriptors_and_is_stored_once(make, monkeypatch):
    numpy, ray = need("numpy"), need("ray")
    # The nodes share this machine, so a descriptor could be fetched here, and the tests would not notice.
    monkeypatch.setattr("multiprocessing.reduction.DupFd", None)
    inner = gpupool.share(numpy.arange(1 << 19))
    outer = gpupool.share({"inner": inner, "own": numpy.ones(1 << 19)})

    def read(handle):
        table = handle.get()
        return int(table["inner"].get()[-1] + table["own"][0]), table["own"].flags.writeable

    def fail():
        raise ValueError(numpy.arange(1 << 19))

    with make(2, lambda array: array.fill(0), (numpy.ones(1 << 19),)) as pool:
        stored, put = [], ray.put
        monkeypatch.setattr(ray, "put", lambda value: stored.append(getattr(value, "key", None)) or put(value))
        assert pool.broadcast(read, (outer,)) == [(1 << 19, False)] * 2
        assert pool.map(read, [outer] * 20) == [(1 << 19, False)] * 20
        assert len(list(filter(None, stored))) == 1
        made_there = pool.apply(lambda: gpupool.share(numpy.arange(1 << 19)))
        assert pool.broadcast(lambda: int(made_there.get()[9])) == [9, 9]
        with pytest.raises(ValueError, match="524287") as caught:
            pool.apply(fail)
        assert caught.value.args[0].flags.writeable
        del caught


def test_a_task_starts_even_if_its_argument_takes_longer_to_cross_than_its_timeout(make):
    with make(1, task_timeout=0.001) as pool, pytest.raises(gpupool.TaskTimeoutError):
        pool.apply_async(lambda _: time.sleep(100), (bytes(20 << 20),)).get(60)


def test_the_executor_and_replayed_broadcasts(make, cluster):
    with gpupool.ProcessPoolExecutor(1, address=cluster.address) as executor:
        assert list(executor.map(pow, [2, 3], [3, 2])) == [8, 9]
        assert executor.submit(place).result()[0] in ("head", "other")
    with make(1, maxtasksperchild=1) as pool:
        pool.broadcast(lambda: os.environ.update(REPLAYED="yes"), replay=True)
        assert pool.map(lambda _: os.environ["REPLAYED"], range(3)) == ["yes"] * 3


def test_terminate_ends_a_running_task_and_what_it_started(make, tmp_path):
    def task():
        note(tmp_path / "pids", f"{os.getpid()} {os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '100')}")
        time.sleep(100)

    with make(1) as pool:
        pool.apply_async(task)
        pids = wait_until(lambda: notes(tmp_path / "pids"), 60)
    assert len(pids) == 2
    assert not is_running(pids[0])
    assert wait_until(lambda: not is_running(pids[1]))


def test_another_version_on_a_node_stops_the_pool(make, monkeypatch):
    monkeypatch.setattr(gpupool, "__version__", "0.0.1")
    with make(1) as pool, pytest.raises(gpupool.WorkerStartError, match=r"node 127.0.0.1 .*not 0\.0\.1"):
        pool.apply(abs, (1,))
