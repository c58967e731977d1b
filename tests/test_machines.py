"""Shared, split and unusual machines, on the simulated driver."""

import contextlib
import os
import sys

import pytest
import simcuda
from helpers import need
from simcuda import SIM, placed, uuid

import gpupool
from gpupool._spawn import cores

pytestmark = pytest.mark.usefixtures("eight_gpus")
GIB = 1 << 30


def entries(*args, **options):
    with gpupool.Pool(*args, **options) as pool:
        return pool.broadcast(lambda: os.environ["CUDA_VISIBLE_DEVICES"])


def fraction(**options):
    with gpupool.Pool(1, backend=SIM, **options) as pool:
        return pool.apply(lambda: simcuda.memory_fraction)


@pytest.fixture
def occupy(tmp_path, monkeypatch):
    """Four GPUs that keep a record of their contexts. The result gives process 1 a context on some of them."""
    folder = tmp_path / "contexts"
    folder.mkdir()
    monkeypatch.setenv("SIM_CONTEXTS", str(folder))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    return lambda *gpus: [(folder / f"{gpu}.1").touch() for gpu in gpus]


@pytest.mark.parametrize("pids", ["ours", "host", "hidden"])
def test_free_gpus_are_those_that_only_this_program_uses(script, occupy, pids):
    occupy(0, 3)
    source = """
        import gpupool, simcuda
        simcuda.use(1)
        with gpupool.Pool(devices=[2, 3], initializer=simcuda.use) as ours:
            ours.broadcast(int)
            with gpupool.Pool(devices=[0]) as lazy, gpupool.Pool(devices=" Free") as pool:
                lazy.apply(simcuda.init)
                print(pool.broadcast(simcuda.physical_gpus))
    """
    assert script(source, env={"SIM_PIDS": pids}).stdout == "[[1], [2]]\n"


@pytest.mark.parametrize(("pids", "reason"), [("ours", r"process 1 \(1.0 GiB\)"), ("hidden", "cannot be seen here")])
def test_with_no_free_gpu_the_error_lists_what_is_in_use(occupy, monkeypatch, pids, reason):
    monkeypatch.setenv("SIM_PIDS", pids)
    occupy(0, 1, 2)
    with pytest.raises(gpupool.DeviceError, match="only 1 of the 2"):
        gpupool.Pool(devices="free", devices_per_worker=2)
    occupy(3)
    with pytest.raises(gpupool.DeviceError, match=f"3: Sim GPU, 15.0 GiB free of 16.0 GiB: .*{reason}"):
        gpupool.Pool(devices="free")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(gpupool.DeviceError, match="No GPU is visible"):
        gpupool.Pool(devices="free")


def test_with_a_cap_a_gpu_is_free_if_it_has_that_much_room():
    assert placed(devices="free", gpu_memory="15GiB") == [[0], [1]]
    assert placed(devices="free", gpu_memory=0.5, workers_per_device=2) == [[0], [0]]
    with pytest.raises(gpupool.DeviceError, match=r"less than the 18\.0 GiB"):
        gpupool.Pool(devices="free", gpu_memory="9GiB", workers_per_device=2)


def test_more_workers_than_the_free_gpus_hold_get_a_warning(recwarn):
    assert placed(3, devices="free", gpu_memory="5GiB") == [[0], [1], [2]] and not recwarn
    with pytest.warns(RuntimeWarning, match=r"2 workers share GPU 0 and may take 30\.0 GiB, but it has 16\.0 GiB free"):
        assert placed(3, devices="free", gpu_memory="15GiB") == [[0], [1], [0]]


def test_as_many_workers_as_fit_with_their_contexts(monkeypatch):
    monkeypatch.setenv("SIM_MACHINE", "mixed")  # GPU 5 has 27 GiB free, GPU 0 has 16 and GPU 7 has 9
    options = {"devices": [uuid(7), uuid(0), uuid(5)], "workers_per_device": " Auto", "gpu_memory": "8GiB"}
    monkeypatch.setattr(cores, "usable_cores", lambda: 64)
    assert sorted(placed(**options)) == [[0], [5], [5], [5], [7]]
    assert sorted(placed(**options | {"gpu_memory": "12GiB"})) == [[0], [5], [5]]
    assert placed(**options | {"gpu_memory": 0.85}) == [[0]]
    monkeypatch.setattr(cores, "usable_cores", lambda: 4)
    assert sorted(placed(**options)) == [[0], [5], [5], [7]]
    with pytest.raises(gpupool.DeviceError, match="room for 5 workers, not 6"):
        gpupool.Pool(6, **options)
    with pytest.raises(gpupool.DeviceError, match=r"(?s)no room.*27\.0 GiB free"):
        gpupool.Pool(**options | {"gpu_memory": "27GiB"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert placed(workers_per_device="auto", gpu_memory="1GiB") == [[]] * 4


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"workers_per_device": "auto"}, "Add gpu_memory="),
        ({"workers_per_device": "many"}, "a whole number, or 'auto'"),
        ({"workers_per_device": "auto", "gpu_memory": 0.5, "devices": "inherit"}, "no meaning"),
    ],
)
def test_auto_is_refused_where_it_cannot_be_worked_out(options, text):
    with pytest.raises(ValueError, match=text):
        gpupool.Pool(**options)


def test_a_default_pool_that_leaves_gpus_idle_says_so_once(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    with pytest.warns(RuntimeWarning, match="6 of the 8 GPUs idle") as said:
        assert placed() == placed() == placed(2) == [[0], [1]]
    assert len(said) == 1


@pytest.mark.parametrize("waits", [True, False])
def test_a_context_spoiled_behind_every_framework_costs_one_task(waits):
    def task(x):
        simcuda.use(0)
        simcuda.synchronize()
        if x in (0, 4):
            simcuda.use(1)
            simcuda.trap()
            if waits:
                simcuda.synchronize()
            simcuda.use(0)
        return x

    with gpupool.Pool(1, devices="inherit") as pool:
        results = pool.map(task, range(8), return_exceptions=True)
    assert [x for x, result in enumerate(results) if result != x] == [0, 4]
    assert "CUDA error 719" in str(results[4])


@pytest.mark.parametrize(
    "module",
    ["", "raise ImportError", "print('old')\nclass NVMLError(Exception): pass\ndef nvmlInit(): raise NVMLError"],
)
def test_with_an_old_pynvml_the_driver_is_asked(tmp_path, monkeypatch, module):
    (tmp_path / "pynvml.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    assert [(gpu.uuid, gpu.free_memory // GIB) for gpu in gpupool.devices()] == [(uuid(i), 16 - i) for i in range(8)]
    assert placed(devices="free", gpu_memory="15GiB") == [[0], [1]]
    with pytest.raises(gpupool.DeviceError, match="does not say what runs on it"):
        gpupool.Pool(devices="free")


@pytest.mark.parametrize("machine", ["jetson", "spark"])
def test_a_gpu_that_uses_the_hosts_memory_has_a_size(monkeypatch, machine):
    monkeypatch.setenv("SIM_MACHINE", machine)
    assert fraction(gpu_memory="4GiB") == 0.25
    gpu = gpupool.devices()[0]
    assert 0 < gpu.free_memory <= min(gpu.total_memory, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def test_a_driver_that_cannot_start_is_reported(monkeypatch):
    monkeypatch.setenv("SIM_MACHINE", "broken")
    with pytest.warns(RuntimeWarning, match="DRIVER_MISMATCH"):
        assert gpupool.devices() == []


def test_under_mps_workers_are_pinned_by_uuid(tmp_path, monkeypatch):
    (tmp_path / "control").touch()
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("SIM_MACHINE", "mps")
    assert entries(devices="all") == [uuid(2), uuid(6)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert entries(devices="all") == [uuid(6)]
    assert placed(devices="all") == [[6]]


def test_an_index_is_used_only_where_it_has_one_meaning(monkeypatch):
    monkeypatch.setenv("SIM_MACHINE", "mixed")
    assert entries(devices=[0]) == [uuid(5)]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert entries(devices=[0]) == ["0"]
    assert placed(devices=[0], environ={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}) == [[0]]


@pytest.mark.parametrize("setting", ["1gpu2,2ampere", "+3,04", "2,", "5 ,6", "none", "gpu-1111", "GPU-7,1", "1.5,x,2"])
def test_an_odd_setting_means_what_it_means_to_the_driver(monkeypatch, setting):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    (seen,) = placed(1, devices="inherit")
    assert [gpu.uuid for gpu in gpupool.devices()] == list(map(uuid, seen))
    assert placed(2) == [seen[i % len(seen) :][:1] if seen else [] for i in range(2)]


def test_a_change_of_the_variable_after_cuda_has_started_applies_only_to_workers(script):
    source = """
        import os, gpupool, simcuda
        gpupool.register_backend(simcuda.SimBackend)
        simcuda.init()
        os.environ["CUDA_VISIBLE_DEVICES"] = "5,3"
        assert [gpu.uuid[4] for gpu in gpupool.devices()] == ["2", "3"] == [*gpupool.current_worker().gpus]
        with gpupool.Pool(devices="all") as pool:
            assert pool.broadcast(simcuda.physical_gpus) == [[5], [3]]
        with gpupool.Pool(1, devices="inherit") as pool:
            there, back = pool.apply(lambda a: (a.device, a), [simcuda.Array(0, 1)])
            assert there == back.device == 1
        with gpupool.Pool(devices="cuda:0") as pool:
            assert pool.apply(simcuda.physical_gpus) == [2]
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert gpupool.current_device() == "cuda:0" and len(gpupool.devices()) == 2
    """
    assert script(source, env={"CUDA_VISIBLE_DEVICES": "2,3"}).stderr.count("changed after CUDA started") == 1


@pytest.mark.parametrize("devices", ["auto", "inherit"])
@pytest.mark.parametrize(
    ("setting", "expected"), [(None, 0.5), ("0", 0.5), (uuid(0), 0.5), ("1,0", 0.5), ("MIG-bbbb", 0.25)]
)
def test_under_mig_a_cap_is_a_part_of_the_instance(monkeypatch, devices, setting, expected):
    monkeypatch.setenv("SIM_MACHINE", "small-mig")
    if setting:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert fraction(gpu_memory="1GiB", devices=devices) == expected


def test_a_cap_is_a_part_of_what_the_driver_does_not_reserve(monkeypatch):
    monkeypatch.setenv("SIM_MACHINE", "reserving")
    assert fraction(gpu_memory="4GiB") == 0.5


def test_a_result_from_another_mig_instance_lands_on_the_one_that_cuda_shows(monkeypatch):
    monkeypatch.setenv("SIM_MACHINE", "mig")
    assert gpupool.Backend.gpu_index(gpupool.devices()[1].uuid) == 0


def test_a_cap_over_gpus_of_different_sizes_says_what_it_comes_to(monkeypatch):
    monkeypatch.setenv("SIM_MACHINE", "mixed")
    with pytest.warns(RuntimeWarning, match=r"4\.0 GiB on the smallest"):
        assert fraction(gpu_memory="8GiB", devices_per_worker=2) == 0.25
    with pytest.raises(gpupool.DeviceError, match=r"the GPU has 16\.0 GiB"):
        gpupool.Pool(gpu_memory="20GiB")


def test_exclusive_mode_is_explained_wherever_a_context_is_refused(occupy, monkeypatch, capfd):
    monkeypatch.setenv("SIM_MACHINE", "exclusive")
    with pytest.raises(gpupool.DeviceError, match=r"2 workers cannot share.*exclusive-process.*MPS"):
        gpupool.Pool(backend=SIM, workers_per_device=2)
    assert placed(devices=[0], workers_per_device="auto", gpu_memory="1GiB") == [[0]]
    occupy(0)
    assert placed(devices="free", gpu_memory="1GiB") == [[1], [2], [3]]
    with gpupool.Pool(1) as pool:
        refused, other = pool.map(lambda f: f(), [simcuda.use, lambda: 1 / 0], return_exceptions=True)
    assert "GPU 0 is in exclusive-process mode" in refused.__notes__[0]
    assert not hasattr(other, "__notes__")
    with gpupool.Pool(1, simcuda.use) as pool, pytest.raises(gpupool.WorkerStartError, match="exclusive-process"):
        pool.apply(int)
    process = gpupool.Process(target=simcuda.use)
    process.start()
    process.join()
    assert "exclusive-process" in capfd.readouterr().err


def test_exclusive_mode_is_explained_when_the_parent_cannot_take_a_result(script, occupy):
    source = """
        import gpupool, simcuda
        class OnGpu:
            def __reduce__(self):
                return simcuda.use, ()
        with gpupool.Pool(1, simcuda.use) as pool:
            pool.apply(OnGpu)
    """
    assert "keep the parent off it" in script(source, env={"SIM_MACHINE": "exclusive"}, check=False).stderr


def test_where_ipc_fails_in_the_receiver_share_falls_back_on_the_host(script):
    script("""
        import os, weakref, gpupool, helpers, simcuda
        class Memory:
            pass
        def open_handle(owner, token):
            if os.getpid() != owner:
                raise RuntimeError("CUDA error: invalid resource handle")
            return Memory()
        class Lender(simcuda.SimBackend):
            def reduces(self, cls):
                return cls is Memory
            def reduce(self, obj, transfer):
                if transfer.kind == "snapshot":
                    return open_handle, (os.getpid(), transfer.lend(obj, self.gpu_id(0)))
                copies.append(1)
                return bytes, (transfer.buffer(1 << 20, lambda memory: memory.__setitem__(-1, 7)),)
        copies, memory = [], Memory()
        gpupool.register_backend(Lender)
        handle, memory = gpupool.share([memory]), weakref.ref(memory)
        with gpupool.Pool(2, devices=[0]) as pool:
            assert pool.broadcast(lambda handle: handle.get()[0][-1], [handle]) == [7, 7]
        assert len(copies) == 1 and memory() is not None
        del handle
        helpers.wait_until(lambda: memory() is None)
    """)


def test_a_shares_arrays_refuse_writes_on_every_gpu(script):
    need("numpy")
    script("""
        import numpy as np, gpupool, simcuda
        class Memory:
            pass
        class Lender(simcuda.SimBackend):
            def reduces(self, cls):
                return cls is Memory
            def reduce(self, obj, transfer):
                if transfer.kind == "snapshot" and transfer.receiver_sees(self.gpu_id(0)):
                    return Memory, (), {"how": "lent", "token": transfer.lend(obj, self.gpu_id(0))}
                return Memory, (), {"how": "copied"}
        def look(handle):
            memory, *arrays = handle.get()
            return memory.how, [array.flags.writeable for array in arrays]
        gpupool.register_backend(Lender)
        handle = gpupool.share([Memory(), np.ones(3), np.ones(1 << 20)])
        with gpupool.Pool(2, devices=[0, 1]) as pool:
            seen = pool.broadcast(look, [handle])
        assert seen == [("lent", [False, False]), ("copied", [False, False])], seen
    """)


def test_a_snapshot_may_be_finished_later_and_is_made_on_the_host_if_that_fails(script):
    script("""
        import gpupool, simcuda
        class Memory:
            pass
        def describe():
            if len(seen) > 3:
                raise RuntimeError("out of memory")
            return b"%d in all" % len(seen)
        def opened(description, token):
            return bytes(description)
        class Lender(simcuda.SimBackend):
            def reduces(self, cls):
                return cls is Memory
            def reduce(self, obj, transfer):
                if transfer.kind != "snapshot" or not transfer.receiver_sees(self.gpu_id(0)):
                    return bytes, (b"from the host",)
                seen.append(obj)
                return opened, (transfer.later(describe), transfer.lend(obj, self.gpu_id(0)))
        seen = []
        gpupool.register_backend(Lender)
        with gpupool.Pool(1, devices=[0]) as pool:
            for expected in b"2 in all", b"from the host":
                assert pool.apply(gpupool.Shared.get, [gpupool.share([Memory(), Memory()])]) == [expected] * 2
    """)


def test_a_vector_env_has_no_more_workers_than_fit():
    gymnasium = need("gymnasium")
    from gpupool.vector import VectorEnv

    factories = [lambda: gymnasium.make("CartPole-v1")] * 2
    with contextlib.closing(VectorEnv(factories, devices=[0], workers_per_device="auto", gpu_memory="9GiB")) as envs:
        assert envs.num_workers == 1


def test_the_fences_that_arm_needs_leave_the_hand_offs_working(script, tmp_path):
    need("numpy")
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nreal = os.uname()\nos.uname = lambda: os.uname_result((*real[:4], 'aarch64'))"
    )
    source = """
        import os, numpy as np, gpupool
        from gpupool import _ordering
        from gpupool._shm import segments
        with gpupool.Pool(1) as pool:
            assert _ordering.fence is not bool and pool.apply(lambda: _ordering.fence is not bool)
            assert [pool.apply(np.sum, [np.full(1 << 20, n)]) for n in range(6)] == [n << 20 for n in range(6)]
            assert 0 < len(segments._pool) < 6  # they came back, and were used again
            *done, died = pool.map(lambda x: x if x < 4 else os._exit(1), range(5), 5, return_exceptions=True)
            assert done == [0, 1, 2, 3] and isinstance(died, gpupool.WorkerDiedError)
    """
    script(source, env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})


def test_the_note_about_a_full_gpu_comes_before_the_one_about_the_script(script):
    script("""
        import gpupool, helpers, simcuda
        def task():
            raise simcuda.OutOfMemory
        with gpupool.Pool(backend=simcuda.SIM, devices=[0], workers_per_device=2) as pool:
            (error,) = pool.starmap(task, [()], return_exceptions=True)
        assert "2 workers share" in error.__notes__[0] and "helpers" in error.__notes__[1]
    """)
