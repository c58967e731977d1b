"""Classes, functions, arrays and their holders arrive as a fork would have them."""

import sys
import textwrap

import pytest
from helpers import need


@pytest.fixture
def run(script):
    return lambda source: script("import gpupool\npool = gpupool.Pool(1)\n" + textwrap.dedent(source))


def test_class_keywords_reach_an_imported_hook(run, tmp_path):
    (tmp_path / "steps.py").write_text(
        "known = {}\nclass Step:\n def __init_subclass__(cls, key, size=0): known[key] = cls.__name__, size\n"
        "class Kept:\n def __init_subclass__(cls, key): cls.key = key; known[key] = 1\n"
        "class Meta(type):\n def __new__(m, *args, tag): known[tag] = 2; return super().__new__(m, *args)"
    )
    done = run("""
        import steps
        SIZE = 3
        class Resize(steps.Step, key="resize", size=SIZE * 2): pass
        class Tagged(metaclass=steps.Meta, tag="tag"): pass
        def make(key):
            class Local(steps.Kept, key=key): pass
            return Local
        Made = make("made")
        class Own(steps.Step, key="own"):
            count = 0
            def __init_subclass__(cls, flag, **others):
                super().__init_subclass__(**others)
                cls.flag, Own.count = flag, Own.count + 1
        class Child(Own, flag=True, key="child"): pass
        pool.apply(lambda: (Resize, Tagged, Made, Own))
        assert pool.apply(lambda: (Child.flag, Own.count, steps.known)) == (True, 1, steps.known)
        class Computed(steps.Step, key=str(1)):
            size = 5
        assert pool.apply(lambda: Computed.size) == 5
    """)
    assert done.stderr.count("'key' of class Computed cannot be recovered") == 1


def test_annotations_and_source_are_there(run):
    done = run("""
        import dataclasses, decimal, inspect, typing
        from pathlib import Path
        class Other: ...
        Paths = list[Path]
        @dataclasses.dataclass
        class Job:
            folder: "Path"
            others: typing.Optional[list["Other"]]
            size: int = 1
        def work(paths: "Paths") -> "decimal.Decimal": ...
        def look(): return [(typing.get_type_hints(obj), inspect.getsource(obj)) for obj in (Job, work)]
        assert pool.apply(look) == look()
        class Later:
            size: int
        assert pool.apply(lambda: Later.__annotations__) == {"size": int}
        def nest():
            import multiprocessing
            with multiprocessing.get_context("spawn").Pool(1) as inner:
                return inner.apply(abs, (-1,))
        print("once", pool.apply(nest))
    """)
    assert done.stdout == "once 1\n"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated lazily only from Python 3.14")
def test_lazy_annotations_may_name_what_does_not_exist(run):
    run("""
        class Node:
            next: Node | None
        class Odd:
            x: Undefined
        def work(x: Undefined): ...
        found = pool.apply(lambda: [obj.__annotations__ for obj in (Node, Odd, work)])
        assert found == [{"next": Node | None}, {"x": "Undefined"}, {"x": "Undefined"}]
    """)


def test_typed_dicts_and_a_scripts_metaclass_work(run):
    run("""
        import typing
        class Row(typing.TypedDict, total=False):
            size: int
        class Meta(type):
            made = []
            def __new__(meta, name, bases, body, tag):
                meta.made.append(name)
                return super().__new__(meta, name, bases, body | {"tag": tag})
        class First(metaclass=Meta, tag=1): ...
        class Second(First, tag=2): ...
        assert pool.apply(lambda: (First.tag, Row.__optional_keys__)) == (1, {"size"})
        assert pool.apply(lambda: (Second.tag, Meta.made)) == (2, ["First", "Second"])
    """)


def test_mocks_work(run):
    run("""
        import asyncio
        from unittest import mock
        client, waiter = mock.MagicMock(), mock.AsyncMock(return_value=2)
        client.fetch.return_value, client.__len__.return_value = 7, 3
        client.fetch(1)
        def task():
            return client.fetch(2), len(client), int(client), client.fetch.call_args_list, asyncio.run(waiter())
        assert pool.apply(task) == (7, 3, 1, [mock.call(1), mock.call(2)], 2)
        assert pool.apply(lambda: client.fetch.call_count) == 2
        assert pool.apply(lambda given: given.fetch(), (client,)) == 7
    """)


def test_a_class_made_for_one_call_is_freed_on_both_sides(run):
    run("""
        import dataclasses, enum, gc, helpers
        class Base: ...
        def alive():
            gc.collect(); gc.collect()
            return len(Base.__subclasses__())
        def call(n):
            @dataclasses.dataclass
            class Job(Base):
                size: int
                table = [n]
                def run(self): return super().__sizeof__() and self.size + self.table[0]
            assert pool.apply(Job.run, (Job(1),)) == pool.apply(lambda: Job(1).run()) == n + 1
            assert type(pool.apply(Job, (1,))) is Job
        for n in range(30):
            call(n)
        assert helpers.comes_true(lambda: alive() <= 1 and pool.apply(alive) <= 1, 20)
    """)


def test_a_holder_of_a_thread_lock_crosses_as_a_global_but_not_as_an_argument(run):
    run("""
        import threading
        class Meter:
            def __init__(self): self.lock, self.ready = threading.Lock(), threading.Condition()
        meter = Meter()
        lock = meter.lock
        def task():
            with meter.lock, meter.ready:
                return lock.locked()
        with lock:
            assert pool.apply(task)
        [error] = pool.map(id, [meter], return_exceptions=True)
        assert error.path.endswith(".lock")
    """)


def test_equinox_modules_and_custom_gradients_work(run):
    need("equinox")
    run("""
        import equinox as eqx, jax
        class Affine(eqx.Module):
            w: float
            name: str = eqx.field(static=True, default="affine")
        class Twice(Affine):
            b: float
            def __init__(self, w): self.w, self.b = w, 2 * w
            def __call__(self, x): return self.w * x + self.b
        @jax.custom_vjp
        def halved(x): return x
        halved.defvjp(lambda x: (halved(x), None), lambda _, g: (g * 0.5,))
        model = Twice(1.0)
        def task():
            gradient = jax.grad(lambda m: halved(m(3.0)))(model)
            return jax.tree.leaves(Affine(1.0)), [*map(float, jax.tree.leaves(gradient))], Twice(2.0).b
        assert pool.apply(task) == ([1.0], [1.5, 0.5], 4.0)
    """)


def test_an_equinox_module_is_freed_on_both_sides(run):
    need("equinox")
    run("""
        import equinox as eqx, gc, jax
        def count(model):
            gc.collect()
            return model, len(jax.live_arrays())
        model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
        counts = [pool.broadcast(count, [model])[0][1] + count(None)[1] for _ in range(5)]
        assert len(set(counts[1:])) == 1, counts
        assert eqx.tree_equal(pool.apply(count, [model])[0], model)
        class Restores(eqx.Module):
            w: int
            def __setstate__(self, state): self.w = state["w"]
        assert pool.apply(lambda module: module.w, [Restores(3)]) == 3
    """)


def test_numba_finds_its_cache(run):
    need("numba")
    run("""
        import numba
        @numba.njit(cache=True)
        def add(a, b): return a + b
        add(1, 2)
        assert pool.apply(lambda: (add(1, 2), len(add.stats.cache_hits), len(add.stats.cache_misses))) == (3, 1, 0)
    """)


VIEWS = """
    grid, large, flat = zeros((4, 4)), zeros(1 << 20), zeros(6)
    inner, head, left, right = grid[1:-1, 1:-1], large[:2], flat[:4], flat[2:]
    holder = {"row": grid[0]}
    del flat
    def write():
        inner[:] = left[:] = 1
    pool.apply(write)  # the views cross before what they are views of
    pool.apply(lambda: holder["row"].__setitem__(0, 5))
    assert pool.apply(lambda: (float(grid.sum()), right.tolist())) == (9, [1, 1, 0, 0])
    grid[1, 1] = 7
    assert pool.apply(lambda: float(inner.sum())) == 7
    assert pool.apply(lambda: memory(head)) == 8  # no function mentions its base
    windows = slide(zeros(5000), 1000)
    assert pool.apply(lambda: (tuple(windows.shape), memory(windows))) == ((4001, 1000), 20_000)
    def keep(*arrays):
        global given
        given = arrays
    class Holder:
        whole = zeros(2)
    last = Holder.whole[1:]
    pool.apply(lambda: last.__setitem__(0, 1))
    assert pool.apply(lambda: Holder.whole.tolist()) == [0, 1]
    base = zeros(4)
    other = gpupool.Pool(1, keep, (base, base[2:]))
    assert other.apply(lambda: (given[1].__setitem__(0, 1), given[0].tolist())[1]) == [0, 0, 1, 0]
"""


def test_views_of_arrays_write_through_and_windows_stay_small(run):
    need("numpy")
    head = """
    import numpy as np
    from numpy.lib.stride_tricks import sliding_window_view as slide
    def zeros(shape): return np.zeros(shape, "f")
    def memory(array): return array.nbytes if array.base is None else len(memoryview(array.base).cast("B"))"""
    run(head + VIEWS)


def test_views_of_tensors_parametrizations_and_hooks(run):
    need("torch")
    head = """
    import torch
    from torch import zeros
    def slide(tensor, size): return tensor.unfold(0, size, 1)
    def memory(tensor): return tensor.untyped_storage().nbytes()"""
    tail = """
    model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    bias = model.bias.data
    assert pool.apply(lambda: (bias.fill_(3), model.bias.tolist())[1]) == [3, 3]
    assert torch.equal(pool.apply(lambda m: m, (model,)).weight, model.weight)
    from torch.nn.utils.parametrize import remove_parametrizations
    assert pool.apply(lambda: remove_parametrizations(model, "weight").weight.shape) == (2, 2)
    model.bias.register_hook(abs)
    for _ in range(2):
        pool.apply(lambda m: None, (model,))
    """
    assert run(head + VIEWS + tail).stderr.count("gradient hooks do not cross") == 1


def test_a_wrapper_that_calls_itself(run, tmp_path):
    (tmp_path / "retrying.py").write_text(
        "import functools\ndef retry(f):\n @functools.wraps(f)\n def wrapper(x):\n"
        "  return f(x) if x > 0 else wrapper(x + 1)\n return wrapper\n@retry\ndef work(x): return x"
    )
    run("import retrying\nassert pool.map(retrying.work, [-1, 5]) == [1, 5]")


def test_a_module_loaded_by_path_comes_back_and_a_copy_of_the_environment_is_a_copy(run, tmp_path):
    (tmp_path / "settings.py").write_text("SIZE = 3")
    run("""
        import copy, importlib.util, os
        spec = importlib.util.spec_from_file_location("loose", "settings.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        assert pool.apply(lambda held: held, ([module],)) == [module]
        environment = copy.deepcopy(os.environ)
        environment["ONLY_HERE"] = "yes"
        assert pool.apply(lambda sent: sent["ONLY_HERE"], (environment,)) == "yes"
    """)
