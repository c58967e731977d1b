"""The torch loader against the stock one: the same arguments must give the same batches and random draws."""

import collections
import itertools
import random
import warnings

import pytest
from helpers import need

torch = need("torch")
numpy = need("numpy")
DataLoader = need("gpupool.data.torch").DataLoader
data = torch.utils.data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork", "ignore:.*pin_memory")


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.layout) == (theirs.dtype, theirs.shape, theirs.layout)
        assert ours.stride() == theirs.stride() or not ours.numel()
        assert torch.equal(ours, theirs)
    elif isinstance(theirs, collections.abc.Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, (list, tuple)):
        assert len(ours) == len(theirs)
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    else:
        assert ours == theirs


def compare(make_dataset, make_arguments, lengths=(None, None)):
    """Run both loaders for an epoch of each length, and return the batches."""
    runs = []
    for loader_class in DataLoader, data.DataLoader:
        torch.manual_seed(7)
        random.seed(7)
        numpy.random.seed(7)
        loader = loader_class(make_dataset(), **make_arguments())
        epochs = [list(itertools.islice(loader, length)) for length in lengths]
        runs.append((epochs, torch.rand(1)))  # the parent's generator must end in the same state
    assert_same(*runs)
    return runs[0][0]


def draws():
    info = data.get_worker_info()
    place = (info.id, info.num_workers, info.seed) if info else (-1, 0, 0)
    return torch.rand(2), random.random(), numpy.random.rand(2), *place


def noisy_dataset():
    class Noisy(data.Dataset):
        offset = 0

        def __len__(self):
            return 23

        def __getitem__(self, index):
            return index + self.offset, *draws()

    return Noisy()


def noisy_stream():
    class Stream(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            return ((n, *draws()) for n in range((9, 0, 4)[info.id] if info else 5))

    return Stream()


def shift(worker):
    data.get_worker_info().dataset.offset = 100 * worker + random.randrange(50)


ORDERS = {
    "sequential": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "generator": lambda: {"batch_size": 5, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler(range(1, 24), 20)},
    "batch_sampler": lambda: {"batch_sampler": [[3], (1, 2), list(numpy.arange(4)), [22, 0], numpy.arange(2), [5]]},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
}
WORKERS = {
    "none": {"num_workers": 0},
    "two": {"num_workers": 2, "worker_init_fn": shift},
    "persistent": {"num_workers": 3, "persistent_workers": True, "prefetch_factor": 1, "pin_memory": True},
}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("order", ORDERS)
def test_map_style(order, workers):
    epochs = compare(noisy_dataset, lambda: ORDERS[order]() | WORKERS[workers], lengths=(2, None, None))
    assert len(epochs[2]) > 4


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("batching", [{"batch_size": None}, {"batch_size": 2}, {"batch_size": 2, "drop_last": True}])
def test_iterable(batching, workers):
    assert all(compare(noisy_stream, lambda: batching | WORKERS[workers]))


def test_iterable_restarts_after_an_early_exit():
    arguments = {"batch_size": 1, "num_workers": 1, "persistent_workers": True}
    assert len(compare(noisy_stream, arguments.copy, lengths=(2, None))[1]) == 9


@pytest.mark.parametrize("persistent", [False, True])
def test_datapipe_is_shuffled_and_sharded(persistent):
    def pipe():
        return data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()

    first, second = compare(pipe, lambda: {"batch_size": 3, "num_workers": 2, "persistent_workers": persistent})
    assert sorted(torch.cat(first).tolist()) == list(range(20))
    assert torch.cat(first).tolist() != torch.cat(second).tolist()


Pair = collections.namedtuple("Pair", "left right")


class Doubling(dict):
    def update(self, other):
        super().update({key: value * 2 for key, value in other.items()})


@pytest.mark.parametrize(
    "collate_fn", [None, lambda samples: {"wrapped": data.default_collate(samples)}], ids=["default", "wrapped"]
)
@pytest.mark.parametrize("plain", [True, False])
def test_collation(collate_fn, plain):
    def sample(i):
        large = torch.arange(3 * 200 * 200.0).view(200, 200, 3).permute(2, 0, 1) + i
        return {
            "large": large,
            "numpy": numpy.full((300, 300), i, "uint8"),
            "pair": Pair(torch.tensor(i), [numpy.float32(i), "text", b"bytes", 1.5, True]),
            "types": [torch.ones(3, dtype=t) for t in (torch.bfloat16, torch.bool, torch.complex64, torch.int8)],
            "empty": torch.zeros(0, 3),
            "mixed": torch.ones(2, dtype=torch.float64 if i % 2 else torch.float32),
            **({} if plain else {"own": Doubling(x=torch.ones(2))}),
        }

    arguments = {"batch_size": 3, "num_workers": 2, "collate_fn": collate_fn}
    assert len(compare(lambda: [sample(i) for i in range(7)], arguments.copy, lengths=[None])[0]) == 3


def test_a_rule_added_to_the_default_collate_applies(monkeypatch):
    class Box:
        def __init__(self, tensor):
            self.tensor = tensor

    def rule(boxes, *, collate_fn_map):
        return data._utils.collate.collate([box.tensor for box in boxes], collate_fn_map=collate_fn_map) + 1

    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, Box, rule)
    (epoch,) = compare(lambda: [Box(torch.zeros(1))] * 2, lambda: {"batch_size": 2, "num_workers": 1}, [None])
    assert epoch[0].tolist() == [[1], [1]]


def test_getitems_is_used_through_a_subset():
    class Batched(data.Dataset):
        def __getitems__(self, indexes):
            return [index * len(indexes) for index in indexes]

    (epoch,) = compare(lambda: data.Subset(Batched(), [5, 6, 7]), lambda: {"batch_size": 2, "num_workers": 2}, [None])
    assert [batch.tolist() for batch in epoch] == [[10, 12], [7]]


def test_an_index_can_be_any_object():
    class Key:
        def __init__(self, value):
            self.value = value

    class ByKey:
        def __getitem__(self, key):
            return key.value if isinstance(key, Key) else repr(key)

    keys = [Key(3), ("a", 1), (2,), "name", torch.tensor([1, 2]), [numpy.int32(1)], None]
    loaded = list(DataLoader(ByKey(), batch_size=None, sampler=keys, num_workers=2))
    assert loaded == [ByKey()[key] for key in keys]


@pytest.mark.parametrize("make_dataset", [noisy_dataset, noisy_stream])
def test_out_of_order_gives_every_sample(make_dataset):
    ours = DataLoader(make_dataset(), 2, num_workers=3, in_order=False)
    theirs = data.DataLoader(make_dataset(), 2, num_workers=3)
    assert sorted(batch[0].tolist() for batch in ours) == sorted(batch[0].tolist() for batch in theirs)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_changed_dataset_is_seen_unless_workers_persist(persistent):
    dataset = noisy_dataset()
    loader = DataLoader(dataset, 23, num_workers=1, persistent_workers=persistent)
    assert next(iter(loader))[0][0] == 0
    dataset.offset = 50
    assert next(iter(loader))[0][0] == (0 if persistent else 50)


def test_it_is_a_stock_loader():
    loader = DataLoader(range(10), 4, num_workers=1, multiprocessing_context="spawn")
    assert isinstance(loader, data.DataLoader)
    assert len(loader) == len(iter(loader)) == 3


def test_seed_fixes_the_batches_whatever_the_worker_count():
    def run(workers, seed):
        loader = DataLoader(noisy_dataset(), 4, shuffle=True, num_workers=workers, seed=seed)
        return [[batch[:4] for batch in loader] for _ in range(2)]

    first = run(1, seed=3)
    assert_same(first, run(3, seed=3))
    noise = [batch[1][0, 0].item() for run_ in (first, run(1, seed=4)) for epoch in run_ for batch in epoch]
    assert len(set(noise)) == 24


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffling_under_another_default_device(workers):
    """The meta device stands in for a GPU: the stock sampler cannot draw on it either."""
    arguments = {"batch_size": 4, "shuffle": True, "num_workers": workers}
    arguments["collate_fn"] = lambda samples: (samples, torch.empty(0).device.type)
    torch.manual_seed(0)
    expected = [(samples, "meta") for samples, _ in data.DataLoader(range(10), **arguments)]
    torch.set_default_device("meta")
    try:
        with pytest.raises((RuntimeError, NotImplementedError)), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            list(data.DataLoader(range(10), **arguments | {"num_workers": 0}))
        torch.manual_seed(0)
        assert list(DataLoader(range(10), **arguments)) == expected
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("enabled", [True, False])
def test_workers_have_the_grad_mode_that_a_fork_would(enabled):
    with torch.set_grad_enabled(enabled):
        [seen] = DataLoader([0], collate_fn=lambda _: torch.is_grad_enabled(), num_workers=1)
    assert seen is enabled
