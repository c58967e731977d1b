"""On a real GPU, with torch. Each test is a script, so that its parent's use of CUDA is its own."""

import subprocess
import sys
import textwrap

import pytest
import simcuda
from helpers import is_running, wait_until

import gpupool

pytestmark = pytest.mark.gpu

HEAD = "import os, sys, time, torch, gpupool, helpers, simcuda\n"
UNDER_RUN = ["-m", "gpupool", "run"]


@pytest.fixture
def run(script):
    return lambda source, *args, **how: script(HEAD + textwrap.dedent(source), *args, **how)


def test_cuda_starts_only_where_and_when_it_is_asked_for(run):
    run("""
        gpu = gpupool.devices()[0]
        with gpupool.Pool(2, gpu_memory=0.5) as lazy, gpupool.Pool(backend="torch") as eager:
            assert lazy.broadcast(simcuda.is_started) == [False, False]
            assert eager.apply(lambda: (torch._C._cuda_hasPrimaryContext(0), gpupool.current_device())) == (
                True, torch.device("cuda:0"))
            assert lazy.apply(lambda: torch.ones(2, device=gpupool.current_device()).sum().item()) == 2
            assert not simcuda.is_started()
            assert lazy.apply(lambda: torch.ones(2, device="cuda")).is_cuda
        properties = torch.cuda.get_device_properties(0)
        assert (gpu.uuid, gpu.name) == (f"GPU-{properties.uuid}", properties.name)
        with gpupool.Pool(1, devices="cpu") as pool:
            assert not pool.apply(lambda t: torch.cuda.is_available() or t.is_cuda, (torch.ones(9).cuda(),))
    """)


def test_f4_children_start_the_driver_after_their_parent_has(run):
    done = run("""
        import multiprocessing
        simcuda.init()
        torch.ones(1).cuda()
        for context in multiprocessing.get_context("fork"), gpupool, gpupool.get_context(backend="torch"):
            process = context.Process(target=lambda: (simcuda.init(), torch.manual_seed(1), torch.rand(1).cuda()))
            process.start()
            process.join()
            print(process.exitcode)
    """)
    assert done.stdout.split() == ["1", "0", "0"]
    assert "initialization error" in done.stderr


def test_a_preload_that_asks_is_available_is_caught(run, tmp_path):
    (tmp_path / "asks.py").write_text("import torch\ntorch.cuda.is_available()")
    done = run("assert gpupool.Pool(1, preload='asks').apply(lambda: torch.ones(1).cuda().item()) == 1")
    assert done.stderr.count("importing asks starts CUDA") == 1


def test_a_device_side_assert_costs_one_task_of_twenty(run):
    run("""
        def task(x, wait):
            value = torch.ones(4, device="cuda")[torch.tensor([99 if x == 3 else 0], device="cuda")]
            return (value.item() and x) if wait else x
        with gpupool.Pool(1, backend="torch") as pool:
            for wait in True, False:
                results = pool.starmap(task, [(x, wait) for x in range(20)], return_exceptions=True)
                assert [x for x, result in enumerate(results) if result != x] == [3], results
                assert "device-side assert" in str(results[3])
    """)


def test_a_cap_is_kept_and_running_out_frees_the_cache(run):
    run("""
        def hog(_):
            held = [torch.empty(1 << 28, dtype=torch.uint8, device="cuda") for _ in range(8)]
        with gpupool.Pool(backend="torch", gpu_memory="1GiB", workers_per_device=2, devices=[0], retries=1) as pool:
            pids = pool.broadcast(os.getpid)
            error, = pool.map(hog, [0], return_exceptions=True)
            assert isinstance(error, torch.cuda.OutOfMemoryError) and "2 workers share" in error.__notes__[0]
            assert pool.broadcast(lambda: (os.getpid(), torch.cuda.memory_reserved())) == [(pid, 0) for pid in pids]
    """)


def test_a_killed_parent_leaves_the_gpu_free(run):
    source = """
        import faults
        def hold():
            held = torch.ones(1 << 30, device="cuda")
            print(os.getpid(), flush=True)
            faults.hold_the_gil()
        gpupool.Pool(1).apply(hold)
    """
    with run(source, popen=True) as parent:
        worker = int(parent.stdout.readline())
        free = gpupool.devices()[0].free_memory
        parent.kill()
        assert wait_until(lambda: not is_running(worker) and gpupool.devices()[0].free_memory >= free + (4 << 30), 2)


def test_tasks_get_copies_and_processes_and_queues_get_the_same_memory(run):
    done = run("""
        tensor = torch.zeros(1 << 20, device="cuda")
        model = torch.nn.Linear(4, 4).cuda()
        with gpupool.Pool(1, backend="torch", seed=1) as pool:
            back = pool.apply(lambda t: t[::2].add_(1), (tensor,))
            assert back.is_cuda and back.sum() == 1 << 19 and tensor.sum() == 0
            torch.testing.assert_close(pool.apply(lambda: model(back[:4])), model(back[:4]))
            draws = pool.map(lambda _: torch.rand(1, device="cuda").item(), range(3))
        assert len(set(draws)) == 3
        there, here = gpupool.Queue(), gpupool.Queue()
        def child(given):
            given.add_(1)
            received = there.get()
            received.add_(2)
            torch.cuda.synchronize()
            here.put(torch.full((3,), 5.0, device="cuda"))
            there.get()
        process = gpupool.Process(target=child, args=(tensor[:2],))
        process.start()
        there.put(tensor[1:3])
        assert here.get().sum() == 15 and tensor[:4].tolist() == [1, 3, 2, 0]
        there.put(None)
        process.join()
        blind = gpupool.Process(target=lambda t: sys.exit(t.is_cuda or int(t.sum()) != 6), args=[tensor],
                                devices="cpu")
        blind.start()
        blind.join()
        assert (process.exitcode, blind.exitcode) == (0, 0)
    """)
    assert "Traceback" not in done.stderr


def test_the_arguments_of_a_process_outlive_their_tensor_and_are_freed_however_it_ends(run):
    done = run("""
        def child(tensor, pipe, end):
            pipe.recv()
            pipe.send(tensor.sum().item())
            end()
        def is_freed():
            torch.cuda.ipc_collect()
            return torch.cuda.memory_allocated() == 0
        for end in int, sys.exit, lambda: os.kill(os.getpid(), 9):
            tensor, (ours, theirs) = torch.ones(1 << 22, device="cuda"), gpupool.Pipe()
            process = gpupool.Process(target=child, args=(tensor, theirs, end))
            process.start()
            tensor.untyped_storage().resize_(0)
            del tensor
            assert not is_freed() and not torch.zeros(1 << 22, device="cuda").any()
            ours.send(None)
            assert ours.recv() == 1 << 22
            process.join()
            assert helpers.wait_until(is_freed, 5)
    """)
    assert done.stderr == ""


def test_share_uses_ipc_survives_a_death_and_is_freed(run):
    done = run("""
        source = torch.ones(1 << 26, device="cuda")
        before = torch.cuda.memory_allocated()
        handle = gpupool.share({"table": source})
        source.zero_()
        def look(handle):
            table = handle.get()["table"]
            return table.is_cuda, table[-1].item(), table.is_cuda and torch.cuda.memory_allocated()
        with gpupool.Pool(2, backend="torch") as pool, gpupool.Pool(1, devices="cpu") as cpu:
            assert pool.broadcast(look, (handle,)) == [(True, 1, 0)] * 2
            pool.map(lambda h: (h.get(), os._exit(1)), [handle], return_exceptions=True)
            assert pool.broadcast(look, (handle,)) == [(True, 1, 0)] * 2
            assert cpu.apply(look, (handle,)) == (False, 1, False) and look(handle)[:2] == (True, 1)
            assert torch.cuda.memory_allocated() == before + source.nbytes
            del handle
            assert helpers.wait_until(lambda: torch.cuda.memory_allocated() == before, 5)
    """)
    assert done.stderr == ""


def test_a_snapshot_has_the_layout_and_ties_of_its_source(run):
    run("""
        grid = torch.rand(6, 3, 4, 5, device="cuda")
        emptied = torch.ones(9, device="cuda")
        emptied.untyped_storage().resize_(0)
        views = [grid, grid.permute(2, 0, 3, 1), grid[2:4], grid[:, 1, ::2], grid[:, :1].clone().transpose(1, 3),
                 grid.contiguous(memory_format=torch.channels_last), grid.view(torch.int32), grid > 0.5, grid[:0],
                 grid[0, 0, 0, 1], grid[0, 0, :1].expand(7, 5), torch.nn.Parameter(grid.bfloat16())]
        def look(views, emptied):
            assert all(view.is_cuda for view in views) and emptied.untyped_storage().nbytes() == 0
            return [view.tolist() for view in views], views[0].data_ptr() == views[1].data_ptr()
        with gpupool.Pool(1, backend="torch") as pool:
            shared = pool.apply(lambda handle: look(*handle.get()), [gpupool.share((views, emptied))])
            assert shared == pool.apply(look, (views, emptied)) == look(views, emptied)
    """)


def test_a_state_dict_is_one_allocation_whose_tensors_are_still_separate(run):
    done = run("""
        import io
        layers = [torch.nn.Sequential(torch.nn.Linear(n, n + 1), torch.nn.BatchNorm1d(n + 1)) for n in range(1, 40)]
        state = torch.nn.Sequential(*layers).cuda().state_dict()
        before = torch.cuda.memory_stats()["allocation.all.current"]
        handle = gpupool.share(state)
        assert torch.cuda.memory_stats()["allocation.all.current"] == before + 1
        def look(state):
            assert all(t.data_ptr() % 512 == 0 and t.untyped_storage().nbytes() == t.nbytes for t in state.values())
            torch.save(state, saved := io.BytesIO())
            return {name: t.tolist() for name, t in torch.load(io.BytesIO(saved.getvalue())).items()}
        def check(tensor, expected):
            sys.exit(tensor.tolist() != expected or torch.cuda.memory_allocated() != 0)
        def pass_on(handle):
            tensor = handle.get()["7.0.weight"]
            child = gpupool.Process(target=check, args=(tensor, tensor.tolist()))
            child.start()
            child.join()
            return child.exitcode
        with gpupool.Pool(1, backend="torch") as pool:
            assert pool.apply(lambda: look(handle.get())) == look(handle.get()) == look(state)
            assert pool.apply(pass_on, [handle]) == pass_on(handle) == 0
    """)
    assert done.stderr == ""


def test_share_goes_through_the_host_if_the_gpu_has_no_room_for_a_second_copy(run):
    run("""
        torch.cuda.set_per_process_memory_fraction((96 << 20) / torch.cuda.get_device_properties(0).total_memory)
        tensors = [torch.full((8 << 20,), n, dtype=torch.float32, device="cuda") for n in (1, 2)]
        handle = gpupool.share(tensors)
        assert torch.cuda.memory_allocated() == 64 << 20
        with gpupool.Pool(1, backend="torch") as pool:
            assert pool.apply(lambda: [(t.is_cuda, t[-1].item()) for t in handle.get()]) == [(True, 1), (True, 2)]
    """)


def test_a_snapshot_outlasts_the_kernels_that_read_it(run):
    run("""
        def read_late(pipe):
            table = pipe.recv().get()
            table.max().item()
            pipe.send("opened")
            pipe.recv()
            torch.cuda._sleep(1 << 31)
            largest = table.max()
            del table
            pipe.send(largest.item())
        ours, theirs = gpupool.Pipe()
        child = gpupool.Process(target=read_late, args=(theirs,))
        child.start()
        source = torch.ones(1 << 24, device="cuda")
        before = torch.cuda.memory_allocated()
        handle = gpupool.share(source)
        ours.send(handle)
        ours.recv()
        del handle
        ours.send("dropped")
        assert helpers.wait_until(lambda: torch.cuda.memory_allocated() == before, 20)
        torch.full_like(source, 7)  # in the memory that the snapshot had
        assert ours.recv() == 1
        child.join()
    """)


FIELD_FAILURES = {
    "F1": """
        class Data(torch.utils.data.Dataset):
            def __init__(self): self.model = torch.nn.Linear(2, 2).cuda()
            def __len__(self): return 8
            def __getitem__(self, i):
                with torch.no_grad():
                    return self.model(torch.ones(2, device="cuda"))
    """,
    "F2": """
        torch.set_default_device("cuda")
        Data = lambda: torch.utils.data.TensorDataset(torch.ones(8, 2))
    """,
    "F3": """
        torch.save(torch.ones(2, device="cuda"), "sample.pt")
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, i): return torch.load("sample.pt")
    """,
}
READ_IT = """
        batches = [b[0] if isinstance(b, list) else b for b in torch.utils.data.DataLoader(Data(), 2, num_workers=2)]
        print(torch.cat(batches).shape, batches[0].device)
"""


@pytest.mark.parametrize("name", FIELD_FAILURES)
def test_the_stock_loader_fails_as_it_is_and_works_under_run(run, name):
    source = FIELD_FAILURES[name] + READ_IT
    stock = run(source, check=False)
    assert "initialization error" in stock.stderr or "Cannot re-initialize CUDA" in stock.stderr
    done = run(source, python_args=UNDER_RUN)
    assert done.stdout == "torch.Size([8, 2]) cuda:0\n"
    assert "leaked semaphore" not in done.stderr


def test_a_pinned_tensor_is_copied_without_a_warning(run):
    done = run("""
        import mmap
        pinned = torch.ones(1 << 20).pin_memory()
        with gpupool.Pool(1) as pool:
            assert pool.apply(lambda: pinned.add_(1)[0].item()) == 2
            print("and now one that was meant to be shared", file=sys.stderr)
            nameless = torch.frombuffer(mmap.mmap(-1, 4096), dtype=torch.uint8)
            pool.apply(lambda: len(nameless))
        assert pinned[0] == 1
    """)
    assert ["get a copy" in part for part in done.stderr.split("and now")] == [False, True]


def test_a_forwarded_tensor_is_shared_with_a_process_and_a_loud_copy_in_a_queue(run):
    done = run("""
        def bump(tensor):
            tensor += 1
            torch.cuda.synchronize()
        def middle(tensor, queue):
            tensor += 1
            child = gpupool.Process(target=bump, args=(tensor[2:],))
            child.start()
            child.join()
            print("and now through a queue", file=sys.stderr)
            queue.put(tensor)
            queue.put(tensor)
        tensor, queue = torch.zeros(4, device="cuda"), gpupool.SimpleQueue()
        child = gpupool.Process(target=middle, args=(tensor, queue))
        child.start()
        child.join()
        assert tensor.tolist() == queue.get().tolist() == queue.get().tolist() == [1, 1, 2, 2]
    """)
    assert [part.count("crosses as a copy") for part in done.stderr.split("and now")] == [0, 1]


def test_an_allocator_that_cannot_share_gives_one_warning_and_share_still_works(run):
    source = """
        tensors = [torch.ones(4, device="cuda") for _ in range(3)]
        child = gpupool.Process(target=lambda tensors: sys.exit(int(sum(tensors).sum())), args=(tensors,))
        child.start()
        with gpupool.Pool(1) as pool:
            assert pool.apply(lambda handle: sum(handle.get()).sum().item(), [gpupool.share(tensors)]) == 12
        child.join()
        assert child.exitcode == 12
    """
    done = run(source, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert done.stderr.count("crosses as a copy") == 1


def test_share_falls_back_on_the_host_where_a_handle_cannot_be_opened(run):
    run("""
        def without_ipc():
            opens = torch.UntypedStorage._new_shared_cuda
            def spoil_the_handle(index, memory, *rest):
                return opens(index, memory[:-64] + bytes(64), *rest)
            torch.UntypedStorage._new_shared_cuda = staticmethod(spoil_the_handle)
        def look(handle):
            table = handle.get()
            return table.is_cuda, torch.cuda.memory_allocated() >= table.nbytes, table.sum().item()
        source = torch.ones(1 << 20, device="cuda")
        before = torch.cuda.memory_allocated()
        handle = gpupool.share(source)
        with gpupool.Pool(2, without_ipc) as pool:
            assert pool.broadcast(look, (handle,)) == [(True, True, 1 << 20)] * 2
        del handle
        assert helpers.wait_until(lambda: torch.cuda.memory_allocated() == before, 5)
    """)


@pytest.mark.parametrize("waits", [True, False])
def test_a_context_spoiled_through_the_driver_costs_one_task(waits):
    def task(x):
        simcuda.use()
        simcuda.synchronize()
        if x == 1:
            simcuda.trap()
            if waits:
                simcuda.synchronize()
        return x

    with gpupool.Pool(1) as pool:
        results = pool.map(task, range(5), return_exceptions=True)
    assert [x for x, result in enumerate(results) if result != x] == [1]


def test_a_gpu_is_free_until_another_program_uses_it(run):
    source = """
        from gpupool._devices import inventory, occupancy
        with gpupool.Pool(1, simcuda.use, devices=[0]) as busy, gpupool.Pool(1, simcuda.init, devices=[0]) as idle:
            torch.ones(1 << 28, device="cuda")
            busy_pid, idle_pid = busy.apply(os.getpid), idle.apply(os.getpid)
            gpupool.Pool(devices="free").terminate()
            # What counts this program's contexts in a container, where NVML's process ids are of no use.
            gpu, family = gpupool.devices()[0], occupancy.cuda_processes()
            assert {pid for pid in family if occupancy._has_context(pid, family[pid], gpu)} == {os.getpid(), busy_pid}
            print("free", flush=True)
            time.sleep(60)
    """
    with run(source, popen=True) as other:
        try:
            assert other.stdout.readline() == "free\n", other.stderr.read()
            done = run("gpupool.Pool(devices='free')", check=False, env={"CUDA_VISIBLE_DEVICES": "0"})
        finally:
            other.kill()
    assert "no free GPU" in done.stderr


def test_as_many_workers_as_fit_can_all_fill_their_caps(run):
    run("""
        free = gpupool.devices()[0].free_memory
        cap = free // 3 - (710 << 20)
        def fill():
            global held
            torch.ones(64, 64, device="cuda").sum().item()
            held = torch.empty(cap - (32 << 20), dtype=torch.uint8, device="cuda")
        with gpupool.Pool(backend="torch", devices=[0], workers_per_device="auto", gpu_memory=cap) as pool:
            assert len(pool.broadcast(fill)) == min(3, len(os.sched_getaffinity(0)))
    """)


def test_the_variable_is_read_as_the_driver_reads_it(monkeypatch):
    name = gpupool.devices()[0].uuid
    count = "import ctypes as c; d, n = c.CDLL('libcuda.so.1'), c.c_int(); d.cuInit(0); d.cuDeviceGetCount(c.byref(n))"
    for setting in "0,0", "0,-1,0", "0,99", " 0", "00", "0gpu", name, name[:9], name.lower(), f"0,{name}":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
        seen = subprocess.run([sys.executable, "-S", "-c", f"{count}; raise SystemExit(n.value)"]).returncode
        # In a new process, since the variable no longer counts here if an earlier test has started CUDA.
        ours = subprocess.run([sys.executable, "-c", "import gpupool; raise SystemExit(10 + len(gpupool.devices()))"])
        assert ours.returncode - 10 == seen, setting


def test_a_tensor_keeps_its_gpu_when_the_variable_changes_after_cuda_has_started(run):
    run("""
        tensor = torch.ones(2, device="cuda")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert gpupool.current_device() == "cuda:0" and gpupool.devices()
        child = gpupool.Process(target=lambda t: sys.exit(t.is_cuda or int(t.sum()) != 2), args=[tensor])
        child.start()
        child.join()
        assert child.exitcode == 0
    """)
