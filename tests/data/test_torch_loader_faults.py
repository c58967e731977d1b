"""The loader engine, through its torch face: failures, memory and shutdown."""

import contextlib
import gc
import logging
import os
import random
import signal
import threading
import time
import traceback

import leaks
import pytest
from helpers import is_running, need, note, notes, wait_until

import gpupool
from gpupool._ipc.descriptors import wait_readable

torch = need("torch")
DataLoader = need("gpupool.data.torch").DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def dataset(get, length=8):
    class Dataset:
        def __len__(self):
            return length

        def __getitem__(self, index):
            return get(index)

    return Dataset()


def stream(generate):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return generate(torch.utils.data.get_worker_info().id)

    return Stream()


def drain(loader):
    """Every batch as a list, and every error, in the order given."""
    outcomes, batches = [], iter(loader)
    while True:
        try:
            outcomes.append(next(batches).tolist())
        except StopIteration:
            return outcomes
        except Exception as error:
            outcomes.append(error)


def test_an_exception_keeps_its_type_and_names_the_sample():
    class Corrupt(Exception):
        def __init__(self, path, *, size):
            super().__init__(path)
            self.size = size

    def decode(index):
        if index == 3:
            raise Corrupt("3.jpg", size=0)
        return index

    subset = torch.utils.data.Subset(dataset(decode), range(8))
    before, error, *after = drain(DataLoader(subset, 2, num_workers=2))
    assert (before, after) == ([0, 1], [[4, 5], [6, 7]])
    assert type(error) is Corrupt
    assert (error.size, error.sample_index, error.indexes) == (0, 3, [2, 3])
    text = "".join(traceback.format_exception(error))
    assert 'raise Corrupt("3.jpg", size=0)' in text
    assert "worker 1 while loading sample 3" in text


def test_unlike_samples_name_their_batch():
    with pytest.raises(RuntimeError, match="equal size") as caught:
        list(DataLoader(dataset(torch.ones), 2, sampler=[1, 2], num_workers=1))
    assert "samples [1, 2]" in "".join(traceback.format_exception(caught.value))


def test_stop_iteration_in_a_dataset_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(dataset(lambda index: next(iter(()))), num_workers=1))


def test_a_failing_worker_init_fn_keeps_its_type():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(4), num_workers=2, worker_init_fn=lambda worker: 1 / worker))


def replaced_once(tmp_path, initialize, **options):
    """Its first worker dies at sample 1. Each later one calls `initialize` with its number, from 1."""

    def get(index):
        if index == 1 and len(notes(tmp_path / "starts")) == 1:
            os._exit(1)
        return index

    def start(worker):
        note(tmp_path / "starts", worker)
        if number := len(notes(tmp_path / "starts")) - 1:
            initialize(number)

    return DataLoader(dataset(get, 3), None, num_workers=1, worker_init_fn=start, retries=1, **options)


@pytest.mark.filterwarnings("ignore:.*It has been replaced")
def test_a_replacement_whose_worker_init_fn_fails_is_started_again(tmp_path):
    loader = replaced_once(tmp_path, lambda number: 1 / (number - 1), persistent_workers=True)
    assert [*loader, *loader] == [0, 1, 2] * 2
    assert len(notes(tmp_path / "starts")) == 3


@pytest.mark.filterwarnings("ignore:.*It has been replaced")
def test_replacements_whose_worker_init_fn_always_fails_end_the_epoch(tmp_path):
    with pytest.raises(gpupool.WorkerStartError, match="ZeroDivisionError"):
        list(replaced_once(tmp_path, lambda number: 1 / 0))


@pytest.mark.filterwarnings("ignore:.*It has been replaced")
def test_timeout_covers_a_replacements_worker_init_fn(tmp_path):
    with pytest.raises(gpupool.TaskTimeoutError):
        list(replaced_once(tmp_path, lambda number: time.sleep(600), timeout=2))
    assert len(notes(tmp_path / "starts")) == 2


def test_a_stream_that_cannot_start_fails_once():
    error, *rest = drain(DataLoader(stream(lambda worker: iter([1 // worker])), num_workers=2))
    assert (type(error), rest) == (ZeroDivisionError, [[1]])


def test_what_cannot_cross_is_named():
    holder = dataset(abs)
    holder.lock, holder.rows = threading.Lock(), (row for row in ())
    with pytest.raises(gpupool.SerializationError, match=r"dataset\.rows"):
        iter(DataLoader(holder, num_workers=1))
    with pytest.raises(gpupool.SerializationError, match=r"batch\[0\]"):
        list(DataLoader(dataset(lambda index: threading.Lock()), num_workers=1, collate_fn=list))


def test_a_dataset_that_cannot_load_stops_the_loader():
    class Unloadable(list):
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(gpupool.WorkerStartError, match="not a number"):
        list(DataLoader(Unloadable([1, 2]), num_workers=2))


def test_a_death_is_reported_ahead_of_earlier_batches(tmp_path):
    def get(index):
        if index == 0:
            wait_until((tmp_path / "go").exists, 60)
        if index == 3:
            os.kill(os.getpid(), signal.SIGSEGV)
        return index

    batches = iter(DataLoader(dataset(get), 2, num_workers=2))
    with pytest.raises(gpupool.WorkerDiedError, match=r"SIGSEGV while loading the samples \[2, 3\]") as caught:
        next(batches)
    assert (caught.value.indexes, caught.value.worker) == ([2, 3], 1)
    assert isinstance(caught.value, RuntimeError)
    (tmp_path / "go").touch()
    assert [batch.tolist() for batch in batches] == [[0, 1], [4, 5], [6, 7]]


@pytest.mark.filterwarnings("ignore:gpupool.*replaced")
@pytest.mark.parametrize("trouble", ["death", "timeout", "memory"])
def test_retries_load_a_batch_again(trouble, tmp_path):
    def get(index):
        if index == 2 and not notes(tmp_path / "tries"):
            note(tmp_path / "tries", "once")
            if trouble == "memory":
                raise torch.cuda.OutOfMemoryError("out of memory")
            time.sleep(600) if trouble == "timeout" else os._exit(3)
        return index

    loader = DataLoader(dataset(get), 2, num_workers=2, retries=1, timeout=2 if trouble == "timeout" else 0)
    assert drain(loader) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert notes(tmp_path / "tries") == ["once"]


@pytest.mark.filterwarnings("ignore:gpupool.*replaced")
@pytest.mark.parametrize("in_order", [True, False])
def test_kills_from_outside_lose_and_repeat_nothing(in_order):
    chance, seen = random.Random(0), []
    samples = dataset(lambda index: (os.getpid(), large(index)), 120)
    for pids, batch in DataLoader(samples, 2, num_workers=3, retries=20, in_order=in_order):
        seen += batch.mean(dim=1).round().tolist()
        if chance.random() < 0.2:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pids[0]), signal.SIGKILL)
    assert (seen if in_order else sorted(seen)) == list(range(120))


def test_retries_run_out(tmp_path):
    loader = DataLoader(dataset(lambda i: (note(tmp_path / "tries", i), os._exit(3)), 1), num_workers=1, retries=2)
    with pytest.warns(RuntimeWarning, match="replaced"), pytest.raises(gpupool.WorkerDiedError, match="code 3"):
        list(loader)
    assert notes(tmp_path / "tries") == ["0"] * 3


def test_a_batch_that_timed_out_can_still_be_had(tmp_path):
    get = dataset(lambda index: wait_until((tmp_path / "go").exists, 60) and index, 2)
    batches = iter(DataLoader(get, 2, num_workers=1, timeout=0.5))
    with pytest.raises(RuntimeError, match=r"timed out after 0.5 seconds.*\[0, 1\]") as caught:
        next(batches)
    assert isinstance(caught.value, gpupool.TaskTimeoutError)
    (tmp_path / "go").touch()
    batches._epoch._timeout = None  # this part must not depend on the machine's speed
    assert next(batches).tolist() == [0, 1]


def test_a_stuck_persistent_worker_does_not_spoil_the_next_epoch(tmp_path):
    def get(index):
        if not notes(tmp_path / "tries"):
            note(tmp_path / "tries", "once")
            time.sleep(600)
        return index

    loader = DataLoader(dataset(get, 2), num_workers=1, persistent_workers=True, timeout=1)
    with pytest.raises(gpupool.TaskTimeoutError) as kept:
        list(loader)
    assert drain(loader) == [[0], [1]]
    assert kept.value.indexes == [0]


def test_a_persistent_worker_killed_between_epochs_is_replaced():
    loader = DataLoader(dataset(lambda index: os.getpid(), 2), num_workers=2, persistent_workers=True)
    (victim,), (survivor,) = drain(loader)
    os.kill(victim, signal.SIGKILL)
    assert wait_readable([loader._iterator._dispatcher._group.workers[0].child.control], 20)  # reported, and unread
    with pytest.warns(RuntimeWarning, match="no batch is lost"):
        (first,), (second,) = drain(loader)
    assert (first != victim, second) == (True, survivor)


def test_a_death_ends_only_that_workers_stream(tmp_path):
    def generate(worker):
        yield worker
        if worker == 1 and not notes(tmp_path / "died"):
            note(tmp_path / "died", "once")
            os._exit(1)
        yield from (10 + worker, 20 + worker)

    loader = DataLoader(stream(generate), num_workers=2, persistent_workers=True)
    outcomes = drain(loader)
    assert [type(o) for o in outcomes if isinstance(o, Exception)] == [gpupool.WorkerDiedError]
    assert [o for o in outcomes if isinstance(o, list)] == [[0], [1], [10], [20]]
    assert drain(loader) == [[0], [1], [10], [11], [20], [21]]


def test_a_spoiled_gpu_context_costs_one_batch(eight_gpus):
    import simcuda

    def get(index):
        if index == 1:
            simcuda.spoil()
        return index

    first, error, *rest = drain(DataLoader(dataset(get, 4), num_workers=1, backend=simcuda.SimBackend))
    assert (first, type(error), rest) == ([0], gpupool.DeviceError, [[2], [3]])


def test_each_worker_gets_its_gpu_and_the_model_lands_there(script, eight_gpus):
    done = script("""
        import gpupool, gpupool.data.torch, simcuda
        gpupool.register_backend(simcuda.SimBackend)
        buses = simcuda.physical_gpus()

        class Dataset:
            model = simcuda.Array("weights", 7)
            def __len__(self): return 4
            def __getitem__(self, index):
                return [buses.index(bus) for bus in simcuda.physical_gpus()], self.model.device

        print(list(gpupool.data.torch.DataLoader(Dataset(), None, num_workers=2, devices=[2, 5])))
    """)
    assert done.stdout.strip() == str([[[2], 0], [[5], 0]] * 2)


def large(index):
    return torch.full((100_000,), float(index))


def test_kept_batches_stay_valid():
    kept = list(DataLoader(dataset(large, 200), 2, num_workers=2))
    assert all(torch.equal(batch, torch.stack([large(2 * n), large(2 * n + 1)])) for n, batch in enumerate(kept))
    kept[0] += 1
    assert kept[0][1, 0] == 2


def test_dropped_and_abandoned_batches_give_their_buffers_back():
    loader = DataLoader(dataset(large, 40), 2, num_workers=1, persistent_workers=True)
    before, seen = leaks.segments(), set()
    for _ in range(10):
        assert next(iter(loader))[1, 0] == 1
        seen |= leaks.segments() - before
    for _ in loader:
        seen |= leaks.segments() - before
    assert 1 <= len(seen) <= 8


def test_the_dataset_is_pickled_once():
    pickles = []

    class Counted(list):
        def __reduce__(self):
            return list, (pickles.append(1) or [1, 2, 3],)

    assert drain(DataLoader(Counted([1, 2, 3]), num_workers=3)) == [[1], [2], [3]]
    assert pickles == [1]


@pytest.mark.parametrize("ending", ["break", "error", "stuck"])
def test_leaving_an_epoch_frees_everything_without_the_collector(ending):
    def get(index):
        if index == 1 and ending != "break":
            time.sleep(600) if ending == "stuck" else 1 / 0
        return large(index)

    before = leaks.everything()
    gc.disable()
    try:
        try:
            for batch in DataLoader(dataset(get, 50), num_workers=2):
                assert batch.sum() == 0
                if ending != "error":
                    break
        except ZeroDivisionError:
            pass
        del batch
        assert wait_until(lambda: not leaks.everything() - before), leaks.everything() - before
    finally:
        gc.enable()


def test_pinning_runs_on_another_thread_and_skips_device_tensors(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    monkeypatch.setattr(
        torch.accelerator if hasattr(torch, "accelerator") else torch.cuda, "is_available", lambda: True
    )

    class Batch:
        def __init__(self, samples):
            self.samples, self.elsewhere = samples, torch.empty(2, device="meta")

        def pin_memory(self):
            return self.samples, self.elsewhere.pin_memory().is_meta, threading.current_thread().name

    batches = list(DataLoader(range(3), num_workers=2, collate_fn=Batch, pin_memory=True))
    assert batches == [([n], True, "gpupool-pin_0") for n in range(3)]


def test_a_huge_batch_of_indexes_and_much_output_do_not_block(capsys):
    def collate(samples):
        print("x" * 500_000)
        return len(samples)

    assert list(DataLoader(range(900_000), 300_000, num_workers=1, collate_fn=collate)) == [300_000] * 3
    assert capsys.readouterr().out.count("x") == 1_500_000


def test_logs_reach_the_parent(caplog):
    list(
        DataLoader(dataset(lambda index: logging.getLogger("decoder").warning("bad %d", index) or 0, 2), num_workers=1)
    )
    assert caplog.messages == ["bad 0", "bad 1"]


def test_workers_run_their_exit_handlers(tmp_path):
    def register(worker):
        import atexit

        atexit.register(note, tmp_path / "exits", worker)

    list(DataLoader(range(4), num_workers=2, worker_init_fn=register))
    assert sorted(notes(tmp_path / "exits")) == ["0", "1"]


def test_ctrl_c_leaves_the_loader_usable_and_exit_is_clean(script):
    done = script("""
        import os, signal, time, gpupool.data.torch
        parent = os.getpid()

        class Dataset:
            def __len__(self): return 3
            def __getitem__(self, index):
                if not os.path.exists("interrupted"):
                    open("interrupted", "w").close()
                    os.kill(parent, signal.SIGINT)
                return os.getpid()

        loader = gpupool.data.torch.DataLoader(Dataset(), None, num_workers=1, persistent_workers=True)
        try:
            list(loader)
            time.sleep(60)
        except KeyboardInterrupt:
            print(*loader)
        unfinished = iter(loader)
    """)
    pids = done.stdout.split()
    assert (len(pids), done.stderr) == (3, "")
    assert wait_until(lambda: not is_running(pids[0]))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"device": "cpu"}, "Did you mean 'devices'"),
        ({"task_timeout": 3}, "timeout="),
        ({"retries": -1}, "retries=-1"),
        ({"num_workers": 1.5}, "num_workers=1.5"),
        ({"num_workers": 1, "prefetch_factor": 0}, "prefetch_factor=0"),
        ({"timeout": -1}, "timeout=-1"),
        ({"dataset": stream(iter), "retries": 1}, "map-style"),
    ],
)
def test_bad_arguments(arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        DataLoader(**{"dataset": range(3), **arguments})


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_process_that_a_sample_forks_loads_no_other(is_stream, tmp_path):
    def get(index):
        note(tmp_path / "loaded", index)
        if index == 1 and (pid := os.fork()):
            os.waitpid(pid, 0)
        return index

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(get, range(4))

    [batch] = DataLoader(Stream() if is_stream else dataset(get, 4), batch_size=4, num_workers=1)
    assert batch.tolist() == list(map(int, notes(tmp_path / "loaded"))) == [0, 1, 2, 3]
