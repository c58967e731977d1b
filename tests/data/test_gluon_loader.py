"""The Gluon loader against the stock one, and what it does beyond it."""

import gc
import multiprocessing
import os
import time

import leaks
import pytest
from helpers import need, note, notes, wait_until

import gpupool

mx = need("mxnet")
numpy = need("numpy")
DataLoader = need("gpupool.data.gluon").DataLoader
data, transforms = mx.gluon.data, mx.gluon.data.vision.transforms


def described(batch):
    if isinstance(batch, mx.nd.NDArray):
        return type(batch), batch.dtype, batch.shape, batch.asnumpy().tobytes()
    return (type(batch), [described(part) for part in batch]) if isinstance(batch, (list, tuple)) else batch


def compare(dataset, stock_workers=0, **arguments):
    """The stock loader forks, which is slow, and gives the same batches with no workers: so few tests use them."""
    runs = []
    for loader_class, workers in (DataLoader, 2), (data.DataLoader, stock_workers):
        numpy.random.seed(5)
        loader = loader_class(dataset, num_workers=workers, **arguments)
        runs.append([[described(batch) for batch in loader] for _ in range(3)])
    assert runs[0] == runs[1]
    assert all(runs[0])


def images(count=11, side=8):
    pixels = numpy.random.default_rng(0).integers(0, 255, (count, side, side, 3), "uint8")
    return data.ArrayDataset(mx.nd.array(pixels, dtype="uint8"), numpy.arange(count, dtype="int32"))


def dataset(get, length=8):
    return data.SimpleDataset(range(length)).transform(get)


@pytest.fixture
def np_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("last_batch", ["keep", "discard", "rollover"])
def test_batching(last_batch, shuffle):
    compare(images(), batch_size=4, shuffle=shuffle, last_batch=last_batch)


def test_last_batch_in_any_spelling():
    assert [len(batch) for batch in DataLoader(list(range(5)), batch_size=2, last_batch=" Discard")] == [2, 2]


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 2, "sampler": mx.gluon.contrib.data.IntervalSampler(11, 3), "prefetch": 0},
        {"batch_sampler": [[1], (2, 3), numpy.array([9, 0])], "prefetch": 7},
        {"batch_size": 3, "shuffle": True, "auto_reload": True, "pin_memory": True},
        {"batch_size": 3, "thread_pool": True},
        {"batch_size": 3, "batchify_fn": data.dataloader.default_mp_batchify_fn},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_arguments_against_stock_workers(arguments):
    compare(images(), stock_workers=2, **arguments)


def test_a_lambda_batchify_that_returns_slices():
    compare(images(), batch_size=4, batchify_fn=lambda samples: (mx.nd.stack(*[x for x, _ in samples])[1:3], "text"))


def every_kind(make):
    def sample(n):
        large = numpy.arange(40_000).reshape(200, 200).T % 100 + n
        kinds = "float16", "float32", "float64", "uint8", "int8", "int32", "int64"
        return (
            n,
            n / 2,
            [n, 1],
            (numpy.float32(n), make(large[0], "int32")),
            *(form(large, kind) for kind in kinds for form in (make, numpy.asarray)),
        )

    return dataset(sample, 5)


def test_every_kind_of_sample():
    compare(every_kind(lambda values, kind: mx.nd.array(values, dtype=kind)), batch_size=4)


def test_np_mode(np_mode):
    compare(every_kind(lambda values, kind: mx.np.array(values, dtype=kind)), batch_size=4)
    compare(data.ArrayDataset(mx.np.ones((5, 2)), mx.np.arange(5)), stock_workers=2, batch_size=2)


def test_a_compose_that_has_been_called():
    steps = [transforms.Resize(6), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
    transformed = images().transform_first(transforms.Compose(steps))
    assert transformed[0][0].shape == (3, 6, 6)
    compare(transformed, batch_size=4)


def test_a_record_dataset(tmp_path):
    writer = mx.recordio.MXIndexedRecordIO(str(tmp_path / "set.idx"), str(tmp_path / "set.rec"), "w")
    for n in range(7):
        writer.write_idx(n, bytes([n] * 4))
    writer.close()
    records = data.RecordFileDataset(str(tmp_path / "set.rec"))
    for _ in range(2):  # the first pickle closes the parent's reader
        assert len(list(DataLoader(records, 2, num_workers=1, batchify_fn=list))) == 4
    compare(records.transform(lambda record: numpy.frombuffer(record, "uint8")), batch_size=2, shuffle=True)


def test_workers_draw_different_numbers_reproducibly_under_seed():
    noisy = dataset(lambda n: (n, mx.nd.random.uniform(dtype="float64"), numpy.random.rand()))

    def run(workers, **options):
        loader = DataLoader(noisy, 1, shuffle=True, num_workers=workers, **options)
        return [[part.asnumpy().item() for part in batch] for _ in range(2) for batch in loader]

    seeded = run(2, seed=1)
    assert seeded == run(3, seed=1)
    assert [row[0] for row in seeded[:8]] != [row[0] for row in seeded[8:]]
    assert len({number for row in seeded + run(2, seed=2) + run(2) for number in row[1:]}) == 96


def test_iterators_can_overlap():
    loader = DataLoader(dataset(int), 2, num_workers=2)
    assert next(iter(loader)).asnumpy().tolist() == [0, 1]
    pairs = [(a.asnumpy().tolist(), b.asnumpy().tolist()) for a, b in zip(loader, loader, strict=True)]
    assert pairs == [([n, n + 1],) * 2 for n in (0, 2, 4, 6)]


def test_auto_reload_loads_ahead_and_a_dropped_loader_stops(tmp_path):
    before = leaks.processes()
    gc.disable()
    try:
        loader = DataLoader(dataset(lambda n: note(tmp_path / "read", n) or n, 2), 1, num_workers=1, auto_reload=True)
        assert wait_until(lambda: notes(tmp_path / "read") == ["0", "1"])
        assert len(list(loader)) == 2
        assert wait_until(lambda: notes(tmp_path / "read") == ["0", "1"] * 2)
        del loader
        assert wait_until(lambda: leaks.processes() <= before)
    finally:
        gc.enable()


def test_kept_batches_stay_valid_and_writable():
    kept = list(DataLoader(dataset(lambda n: mx.nd.full((100_000,), n), 80), 2, num_workers=2))
    kept[0] += 1
    assert [batch.mean(axis=1).asnumpy().tolist() for batch in kept] == [[1, 2]] + [[n, n + 1] for n in range(2, 80, 2)]


def test_a_pending_operation_keeps_its_batch():
    weights = mx.nd.ones((400, 400))
    loader = DataLoader(dataset(lambda n: numpy.full(400, n // 400, "float32"), 8000), 400, num_workers=2)
    totals = [mx.nd.dot(mx.nd.dot(weights, weights) * 0 + 1, batch).max() for batch in loader]
    assert [total.asscalar() for total in totals] == [400 * n for n in range(20)]


def test_an_operators_error_names_the_sample_and_the_loader_goes_on():
    loader = DataLoader(dataset(lambda n: mx.nd.ones(2) + mx.nd.ones(3 if n == 5 else 2)), 2, num_workers=2)
    for _ in range(2):
        with pytest.raises(mx.MXNetError) as caught:
            list(loader)
        assert caught.value.sample_index == 5


def test_timeout():
    with pytest.raises(multiprocessing.TimeoutError, match=r"samples \[0, 1\]"):
        list(DataLoader(dataset(lambda n: time.sleep(600)), 2, num_workers=1, timeout=0.2))


@pytest.mark.filterwarnings("ignore:gpupool.*replaced")
def test_death_and_retries(tmp_path):
    def get(n):
        if n == 3 and len(notes(tmp_path / "deaths")) < 2:
            note(tmp_path / "deaths", n)
            os._exit(1)
        return n

    with pytest.raises(gpupool.WorkerDiedError, match=r"\[2, 3\]"):
        list(DataLoader(dataset(get), 2, num_workers=2))
    assert mx.nd.concat(*DataLoader(dataset(get), 2, num_workers=2, retries=1), dim=0).asnumpy().tolist() == [*range(8)]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"last_batch": "drop"}, "'discard'"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"timeout": 0}, "timeout=0"),
        ({"thread_pool": True, "seed": 0}, "thread_pool"),
        ({"shuffle": True, "sampler": [1], "seed": 0}, "shuffle"),
    ],
)
def test_bad_arguments(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        DataLoader(range(3), **{"batch_size": 1, "num_workers": 1, **arguments})


@pytest.mark.parametrize("gpus", ["none", "simulated"])
def test_f5_a_new_loader_each_epoch_after_touching_the_gpu(gpus, script, request):
    if gpus == "simulated":
        request.getfixturevalue("eight_gpus")
    source = """
        import sys, leaks, mxnet as mx, simcuda, gpupool.data.gluon

        touch_gpu = simcuda.init if sys.argv[1] == "simulated" else lambda: None
        touch_gpu()

        def augment(image):
            touch_gpu()
            return image * 2

        dataset = mx.gluon.data.SimpleDataset(mx.nd.ones((8, 50_000))).transform(augment)
        held = []
        for epoch in range(6):
            for batch in gpupool.data.gluon.DataLoader(dataset, 2, num_workers=2):
                assert batch.mean().asscalar() == 2
            mx.nd.waitall()
            held.append(len(leaks.descriptors() | leaks.segments()))
        assert held[-1] <= held[1], held
        pending = batch.sum()  # an array over a segment must not upset a fork, or the exit
        try:
            print(len(list(mx.gluon.data.DataLoader(dataset, 2, num_workers=1, timeout=30))))
        except RuntimeError as error:
            print(error)
    """
    done = script(source, gpus)
    assert done.stdout == ("CUDA: initialization error\n" if gpus == "simulated" else "4\n")
    assert "Error" not in done.stderr


@pytest.mark.parametrize("mode", ["legacy", "np"])
def test_arrays_and_blocks_cross_a_pool(mode, request):
    if mode == "np":
        request.getfixturevalue("np_mode")
    module = mx.np if mode == "np" else mx.nd
    arrays = [module.arange(200_000, dtype=kind).reshape(4, -1)[2:4] for kind in ("float32", "int8", "int64")]
    arrays += [mx.nd.ones(3)] + ([mx.np.array(1.5), mx.np.zeros((0, 3)), mx.np.ones(2) > 0] if mode == "np" else [])
    net = mx.gluon.nn.Dense(2)
    net.initialize()
    net.hybridize()
    expected = net(module.ones((1, 3)))
    with gpupool.Pool(1) as pool:
        assert described(pool.apply(lambda arrays: arrays, (arrays,))) == described(arrays)
        assert described(pool.apply(net, (module.ones((1, 3)),))) == described(expected)
