"""What a script's functions, classes and globals mean in a worker. Each test is a real script."""

import textwrap

import pytest
from helpers import need

PRELUDE = "import gpupool\npool = gpupool.Pool(1)\n"


@pytest.fixture
def run(script):
    return lambda source, **how: script(PRELUDE + textwrap.dedent(source), **how)


@pytest.mark.parametrize("serializer", ["cloudpickle", "dill"])
def test_whatever_a_script_defines_works(script, serializer):
    need(serializer)
    source = """
        import abc, collections, concurrent.futures, dataclasses, enum, functools, sys, typing, xml.dom.minidom
        import gpupool

        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.singledispatch
        def kind(x): return "other"
        @kind.register
        def _(x: int): return "int"
        def twice(f):
            @functools.wraps(f)
            def wrapper(*args): return 2 * f(*args)
            return wrapper
        @twice
        def one(): return 1
        class Planet(enum.Enum):
            EARTH = (1, 2)
            def __init__(self, mass, radius): self.mass = mass
        class Shape(abc.ABC):
            registry = {}
            def __init_subclass__(cls): Shape.registry[cls.__name__] = cls
            @abc.abstractmethod
            def area(self): ...
        T = typing.TypeVar("T")
        Id = typing.NewType("Id", int)
        @dataclasses.dataclass(frozen=True)
        class Square(Shape, typing.Generic[T]):
            side: Id = 2
            tags: list = dataclasses.field(default_factory=list)
            def area(self): return self.side ** 2
            @functools.cached_property
            def name(self): return super().__repr__()[:16]
            @classmethod
            def unit(cls): return cls(1)
        class Slotted:
            __slots__ = ("x",)
            def __init__(self, x): self.x = x
        Point = collections.namedtuple("Point", "x y")
        class Pair(typing.NamedTuple):
            a: int
        def counter():
            n = 0
            def up():
                nonlocal n
                n += 1
            return up, lambda: n
        LIMIT = 3

        with gpupool.Pool(1, serializer=sys.argv[1]) as pool:
            echo = lambda x: pool.apply(lambda y: y, (x,))
            assert pool.map(fib, [80]) == [23416728348467685]
            assert pool.apply(lambda: fib.cache_info().currsize) == 81
            assert pool.map(kind, [1, ""]) == ["int", "other"] and pool.apply(one) == 2
            assert echo(Planet.EARTH) is Planet.EARTH and pool.apply(lambda: Planet.EARTH.mass) == 1
            assert pool.apply(lambda s: (s.area(), s.name, isinstance(s, Shape)), (Square(),)) == (
                4, "<__main__.Square", True)
            assert pool.apply(Square.unit) == Square(1) and pool.apply(lambda: Shape.registry) == {"Square": Square}
            assert pool.apply(dataclasses.asdict, (Square(),)) == {"side": 2, "tags": []}
            assert echo(Slotted(5)).x == 5 and type(echo(Point(1, 2))) is Point and echo(Pair(1)) == Pair(1)
            assert echo(one) is one and echo(Square) is Square
            assert pool.apply(lambda up, read: (up(), read())[1], counter()) == 1
            assert pool.apply(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName) == "a"
            assert pool.apply(lambda: globals()["LIMIT"] + eval("one()")) == 5
            assert pool.apply(lambda n: lambda x: x + n + LIMIT, (1,))(1) == 5
    """
    assert script(source, serializer).stderr == ""


def test_dill_carries_more_and_never_empties_a_file(script, tmp_path):
    need("dill")
    script("""
        import threading, gpupool
        with gpupool.Pool(1, serializer=" Dill ") as pool, open("log", "w") as log:
            assert pool.apply(lambda lock: lock.acquire(), (threading.Lock(),))
            print("precious", file=log, flush=True)
            try:
                pool.apply(lambda: log.write("x"))
            except gpupool.SerializationError as error:
                assert error.path == "log", error
            else:
                raise AssertionError
    """)
    assert (tmp_path / "log").read_text() == "precious\n"


def test_a_name_assigned_through_global_belongs_to_the_worker(run):
    run("""
        import threading
        model, calls, connection = "parent's", 10, threading.Lock()
        def load():
            global model, connection
            model, connection = "worker's", "own"
        def count():
            global calls
            calls += 1
            return model, calls, connection
        pool = gpupool.Pool(1, load)
        assert pool.apply(count) == ("worker's", 11, "own")
        model, calls = "changed", 500
        assert pool.apply(count) == ("worker's", 12, "own")
        assert pool.apply(lambda: lambda: model)() == "worker's" and model == "changed"
    """)


def test_a_name_belongs_to_the_worker_whichever_way_the_code_arrives(run):
    run("""
        a = b = c = 0
        def set_a():
            global a
            a = "worker's"
        pool.apply(lambda f: f(), (set_a,))
        def make():
            def set_b():
                global b
                b = "worker's"
            def set_c():
                global c
                c = "worker's"
            return set_b, set_c
        pool.map(lambda f: f(), [make()[0]])
        pool.broadcast(make()[1])
        a = b = c = 1
        assert pool.apply(lambda: [a, b, c]) == ["worker's"] * 3
    """)


def test_a_call_sees_globals_as_of_its_submission(run):
    run("""
        import time
        rate, weights = 1, [1]
        def helper(): return "old"
        class Config:
            size = 1
            def scaled(self): return rate
        def read(_=None): return rate, weights[0], helper(), Config.size, Config().scaled()
        pool.apply_async(time.sleep, (0.2,))
        early, early_map = pool.apply_async(read), pool.map_async(read, range(3))
        lazy = pool.imap(read, (time.sleep(0.1) for _ in range(4)))
        rate, weights[0], Config.size = 2, 2, 2
        def helper(): return "new"
        old, new = (1, 1, "old", 1, 1), (2, 2, "new", 2, 2)
        for result in lazy:
            assert (result, pool.apply(read)) == (old, new)
        assert [early.get(), *early_map.get()] == [old] * 4
        del rate
        assert isinstance(pool.map(read, [0], return_exceptions=True)[0], NameError)
    """)


def test_code_that_an_initializer_kept_sees_each_calls_globals(run):
    run("""
        scale = 1
        class Model:
            def __call__(self): return scale
        def load():
            global model
            model = Model()
        pool = gpupool.Pool(1, load)
        assert pool.apply(lambda: model()) == 1
        scale = 2
        assert pool.apply(lambda: model()) == 2
    """)


def test_an_unchanged_global_is_not_sent_again_and_keeps_the_workers_changes(run):
    run("""
        class Tracked:
            loads, cache = 0, {}
            def __init__(self): self.seen = []
            def __setstate__(self, state):
                Tracked.loads += 1
                vars(self).update(state)
        tracked, other = Tracked(), 0
        def visit(_=None):
            tracked.seen.append(other)
            Tracked.cache[len(tracked.seen)] = 1
            return len(tracked.seen), len(Tracked.cache)
        assert pool.apply(visit) == (1, 1)
        import copy; copy.copy(Tracked.__new__(Tracked))  # the class gains __slotnames__
        other = 1
        assert pool.map(visit, [0, 0]) == [(2, 2), (3, 3)] and pool.apply(lambda: Tracked.loads) == 1
        tracked = Tracked()  # equal to the old one, but the user means to start again
        assert pool.apply(visit) == (1, 3)
    """)


def test_globals_that_share_objects_still_do(run):
    run("""
        class Holder:
            def __init__(self, parameters): self.parameters = parameters
        model = Holder([[0], [0]])
        optimizer = Holder(list(model.parameters))
        scheduler = Holder(optimizer)
        def step(holder):
            holder.parameters[0][0] += 1
        pool.apply(lambda: step(model))
        pool.apply(lambda: step(optimizer))  # first sent now, and the worker's model is not reset
        pool.apply(lambda: step(scheduler.parameters))
        assert pool.apply(lambda: model.parameters[0][0]) == 3
        optimizer.rate = 0.1
        assert pool.apply(lambda: (step(optimizer), model.parameters[0][0])[1]) == 4
        model.parameters[0][0] = 100
        assert pool.apply(lambda: model.parameters[0][0]) == 100
        pool.apply(lambda: step(scheduler.parameters))
        assert pool.apply(lambda: (model.parameters[0][0], scheduler.parameters is optimizer)) == (101, True)
        late = gpupool.Pool(1)
        assert late.apply(lambda: optimizer.parameters[1] is model.parameters[1])
    """)


def test_a_large_global_draws_one_warning_that_points_to_share(run):
    done = run("""
        import time
        class Slow:
            def __reduce__(self):
                time.sleep(0.15)
                return int, ()
        table = Slow()
        for _ in range(12):
            pool.apply(lambda: table)
    """)
    assert done.stderr.count("gpupool.share(table)") == 1


def test_imported_modules_are_imported_afresh(run, tmp_path):
    (tmp_path / "config.py").write_text("LR = 1\ndef load():\n global LR\n LR = 3\ndef reader():\n return lambda: LR\n")
    run("""
        import config
        config.LR = 2
        assert pool.apply(lambda: config.LR) == 1
        assert gpupool.Pool(1, lambda lr: setattr(config, "LR", lr), (config.LR,)).apply(lambda: config.LR) == 2
        assert gpupool.Pool(1, config.load).apply(config.reader()) == 3
    """)


def test_a_module_that_cannot_be_imported_or_is_still_importing_goes_by_value(run, tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "plugin.py").write_text("K = 2\nclass C: pass\ndef f(x): return x * K, C()\n")
    (tmp_path / "unguarded.py").write_text(
        "import gpupool\nprint('once')\ndef f(x): return x + 1\nresult = gpupool.Pool(1).map(f, [1])\n"
    )
    done = run("""
        import importlib.util, sys, unguarded
        spec = importlib.util.spec_from_file_location("plugin", "hidden/plugin.py")
        plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)
        value, instance = pool.apply(plugin.f, (4,))
        assert (value, type(instance), pool.apply(lambda: plugin.f(1)[0])) == (8, plugin.C, 2)
        assert unguarded.result == [2]
    """)
    assert done.stdout == "once\n"


def test_a_result_never_alters_the_parents_classes(run):
    run("""
        class Counter:
            total = 0
            def method(self): ...
        method = Counter.method
        def bump():
            Counter.total += 1
            class Born:
                answer = 42
            return Counter(), Born()
        instance, born = pool.apply(bump)
        assert type(instance) is Counter and Counter.total == 0 and Counter.method is method
        assert pool.apply(lambda b, c: (b.answer, c.total), (born, instance)) == (42, 1)
        assert type(pool.apply(lambda b: b, (born,))) is type(born)
        queue = gpupool.Queue()
        pool.apply(lambda: queue.put(Counter()))
        assert type(queue.get()) is Counter and Counter.total == 0
    """)


def test_a_function_and_its_captures_cross_once_per_worker_for_a_map(run):
    run("""
        import helpers
        class Big:
            def __reduce__(self):
                helpers.note("log", "pickled")
                return helpers.note, ("log", "loaded")
        def main():
            big = Big()
            gpupool.Pool(2).map(lambda x: big, [[i] for i in range(500)], chunksize=1)
        main()
        assert helpers.notes("log") in (["pickled", "loaded"], ["pickled", "loaded", "loaded"])
    """)


def test_an_unpicklable_global_is_named(run):
    done = run(
        """
        import sqlite3, types
        store = types.SimpleNamespace(db=sqlite3.connect(":memory:"))
        assert pool.apply(lambda: 1) == 1
        pool.apply(lambda: store)
        """,
        check=False,
    )
    assert "SerializationError: Cannot send store.db, of type Connection" in done.stderr


def test_the_script_is_never_run_again_and_tracebacks_quote_it(run):
    done = run(
        """
        print("top level")
        def fail():
            raise ValueError("boom")  # quoted
        pool.apply(fail)
        """,
        check=False,
    )
    assert done.stdout == "top level\n"
    assert 'script.py", line 6, in fail\n    raise ValueError("boom")  # quoted' in done.stderr


def test_names_imported_from_random_modules_follow_each_workers_generator(script):
    need("numpy")
    script("""
        import gpupool
        from random import random as draw
        from numpy.random import rand, normal as gauss
        with gpupool.Pool(2) as pool:
            assert len({x for draws in pool.broadcast(lambda: (draw(), rand(), gauss())) for x in draws}) == 6
        seeded = [gpupool.Pool(1, seed=1).apply(lambda: (draw(), rand(), gauss())) for _ in range(2)]
        assert seeded[0] == seeded[1]
    """)


def test_an_imported_object_is_still_the_modules_own(run, tmp_path):
    (tmp_path / "lib.py").write_text(
        "import sqlite3, types\ncfg = types.SimpleNamespace(lr=0, size=0)\nregistry, MISSING = {}, object()\n"
        "db = sqlite3.connect(':memory:')\ndef read(): return cfg.lr, cfg.size, registry, MISSING, db"
    )
    run("""
        import lib, os
        from lib import cfg, db, registry, MISSING
        from os import environ
        cfg.size, alias = 8, [cfg]
        def task():
            alias[0].lr = registry["a"] = 1
            environ["SET"] = "yes"
            return lib.read() == (1, 8, {"a": 1}, MISSING, db), cfg is lib.cfg, os.getenv("SET")
        assert pool.apply(task) == (True, True, "yes")
    """)


def test_a_change_to_one_class_attribute_leaves_the_others(run):
    run("""
        CONFIG = {"size": 1}
        class Holder:
            model, rate, _names = None, 1, ["a"]
            def __init__(self, config=CONFIG): self.size = config["size"]
        def load(): Holder.model = "loaded"
        def read(): return Holder.model, Holder.rate, Holder._names, Holder().size
        pool.apply(load)
        Holder.rate = CONFIG["size"] = 2
        Holder._names.append("b")
        assert pool.apply(read) == ("loaded", 2, ["a", "b"], 2)
        del Holder.rate
        assert not pool.apply(lambda: hasattr(Holder, "rate"))
    """)


@pytest.mark.parametrize("hash_seed", "123")
def test_a_change_to_an_optimizer_never_resets_its_model(run, hash_seed):
    source = """
        model = [0]
        opt = {"parameters": model, "rate": 1}
        def step():
            opt["parameters"][0] += 1
            return model[0]
        assert [pool.apply(step), opt.update(rate=2), pool.apply(step)] == [1, None, 2]
    """
    run(source, env={"PYTHONHASHSEED": hash_seed})


def test_changing_a_name_that_workers_own_draws_a_warning_and_eval_claims_none(run):
    done = run("""
        weight = rate = 0
        def main():
            global rate
            for rate in range(3):
                assert pool.apply(lambda: eval("0") + rate) == rate
        main()
        def tally():
            global weight
            weight += 1
        pool.apply(tally)
        weight = 5
        pool.apply(tally)
    """)
    assert done.stderr.count("RuntimeWarning") == done.stderr.count("'weight' has changed here") == 1


def test_enums_structures_registries_and_thread_state(run, tmp_path):
    (tmp_path / "plugins.py").write_text(
        "class Base:\n name, known = 'base', {}\n def __init_subclass__(cls): Base.known[cls.name] = cls"
    )
    run("""
        import contextvars, ctypes, enum, sys, threading, plugins
        class Perm(enum.Flag):
            NONE, R, W, RW, READ = 0, 1, 2, 3, 1
        class Point(ctypes.Structure):
            _fields_ = [("x", ctypes.c_int)]
        class Plugin(plugins.Base):
            name = "mine"
        points, guard, local = gpupool.Array(Point, [(1,), (2,)]), threading.Lock(), threading.local()
        level = contextvars.ContextVar("level", default=3)
        def task():
            with guard:
                local.x = points[1].x = level.get()
            return Perm["RW"], list(Perm.__members__), plugins.Base.known == {"mine": Plugin}
        assert pool.apply(task) == (Perm.RW, list(Perm.__members__), True) and points[1].x == 3
        assert pool.apply(lambda: getattr(sys.modules[__name__], "Perm", None)) is Perm
    """)


def test_ctypes_structures_with_arrays_and_pointers(run):
    run("""
        import ctypes
        class Inner(ctypes.Union):
            _fields_ = [("word", ctypes.c_uint16), ("parts", ctypes.c_ubyte * 2)]
        class Triple(ctypes.Array):
            _type_, _length_ = ctypes.c_int, 3
        class Record(ctypes.Structure):
            _pack_ = 1
            _fields_ = [("name", ctypes.c_char * 3), ("grid", ctypes.c_double * 2 * 2), ("inner", Inner * 2)]
        class Node(ctypes.Structure):
            pass
        Node._fields_ = [("next", ctypes.POINTER(Node)), ("three", Triple)]
        class Header(ctypes.BigEndianStructure):
            _fields_ = [("sizes", ctypes.c_uint16 * 2)]
        def task(record, numbers):
            shared[1].grid[1][0] = record.grid[0][1] + numbers[1]
            node = Node(three=Triple(1, 2, 3))
            node.next = ctypes.pointer(node)
            return record, numbers, node.next[0].three[2], bytes(Header((1, 2))), ctypes.sizeof(Record)
        shared = gpupool.Array(Record, 2)
        record, numbers, *rest = pool.apply(task, (Record(b"ab", ((1, 2), (3, 4))), (ctypes.c_int * 2)(5, 6)))
        assert (type(record), record.name, type(numbers), shared[1].grid[1][0]) == (Record, b"ab", ctypes.c_int * 2, 8)
        assert rest == [3, bytes([0, 1, 0, 2]), 39]
    """)


def test_a_message_does_not_overwrite_a_running_processs_data(run):
    run("""
        import sys
        seen = ["start"]
        class Job:
            def run(self): seen.append(1)
        queue = gpupool.Queue()
        process = gpupool.Process(target=lambda: (queue.get().run(), queue.get().run(), sys.exit(len(seen))))
        process.start()
        for _ in range(2):
            seen.append("parent's")
            queue.put(Job())
        process.join()
        assert process.exitcode == 3
    """)


def test_arrays_over_shared_memory_are_shared_where_a_fork_would_share_them(script):
    need("numpy")
    done = script("""
        import numpy as np, gpupool
        from multiprocessing.shared_memory import SharedMemory
        block = SharedMemory(create=True, size=64)
        raw = np.frombuffer(gpupool.RawArray("d", 8))[::-2]
        named = np.ndarray((2, 4), "f8", block.buf)[1]
        mapped = np.memmap("table", "f8", "w+", offset=8, shape=4)
        read_only = np.memmap("table", "f8", "r", offset=8, shape=4)
        def keep(array):
            global given
            given = array
        def fill(i):
            given[i] = named[i] = mapped[i] = i + 1
            return read_only[i], type(mapped)
        with gpupool.Pool(2, keep, (raw,)) as pool:
            assert pool.map(fill, range(4)) == [(i, np.memmap) for i in (1, 2, 3, 4)]
            pool.map(lambda array: array.fill(0), [raw, named, mapped])  # arguments are copies, as ever
            assert type(pool.apply(lambda m: m * 2, (np.matrix([[1]]),))) is np.matrix
        assert raw.tolist() == named.tolist() == mapped.tolist() == [1, 2, 3, 4]
        del named
        block.close()
        block.unlink()
    """)
    assert done.stderr == ""


def test_a_new_object_starts_afresh_even_if_it_equals_the_last_and_has_its_address(run):
    run("""
        class Counter:
            def append(self, item):
                self.last = item
            def __len__(self):
                return len(vars(self))
        def step(_):
            before = len(seen)
            seen.append(1)
            return before
        for make in [Counter] * 20 + [list] * 20:
            seen = None
            assert pool.apply(lambda: 0) == 0
            seen = make()
            assert pool.map(step, [0, 1]) == [0, 1]
        with gpupool.Pool(2) as pair:  # one of them misses every other object
            for _ in range(20):
                seen = []
                pair.apply(step, [0])
                seen = []
                assert pair.broadcast(step, [0]) == [0, 0]
    """)


def test_a_deleted_global_is_gone_even_while_an_earlier_call_holds_it(run):
    run("""
        import time
        def read(seconds=0):
            time.sleep(seconds)
            try:
                return value
            except NameError:
                return None
        value = [1]
        with gpupool.Pool(2) as two:
            assert two.broadcast(read) == [[1], [1]]
            slow = two.apply_async(read, (1,))
            del value
            assert two.apply(read) is None and slow.get() == [1]
    """)


def test_a_deleted_global_is_gone_for_the_very_next_apply(run):
    run("""
        def read():
            try:
                return value
            except NameError:
                return None
        for n in range(300):
            value = [n]
            assert pool.apply(read) == [n]
            del value
            assert pool.apply(read) is None
    """)


@pytest.mark.parametrize("serializer", ["cloudpickle", "dill"])
def test_no_write_to_a_file_is_lost_and_no_temporary_file_deleted(script, serializer):
    need(serializer)
    source = """
        import os, sys, tempfile, gpupool
        def refused(task):
            try:
                pool.apply(task)
            except gpupool.SerializationError as error:
                return error.path.startswith("file")
        with gpupool.Pool(1, serializer=sys.argv[1]) as pool:
            for mode in "w", "a", "w+", "a+", "r+", "w+b":
                with open("log", mode) as file:
                    assert refused(lambda: file.write("x")), mode
            for mode in "r", "rb", "w+":
                with tempfile.NamedTemporaryFile(mode) as file:
                    assert refused(lambda: file.name) and os.path.exists(file.name), mode
            with open("log", "w") as file:
                file.write("text")
            with open("log") as file:
                assert pool.apply(lambda: file.read()) == "text"
    """
    script(source, serializer)


def test_every_change_to_a_small_plain_global_is_seen(script):
    script("""
        import threading, gpupool
        table = {"rate": 1, "layers": [64, 64], "tags": {"a"}}
        def read(): return repr(table)
        changes = [
            lambda: table["layers"].append(1), lambda: table.update(rate=1.0), lambda: table.update(rate=True),
            lambda: table["tags"].clear(), lambda: table.update(layers=table.pop("layers")), lambda: table.update(z=1j),
        ]
        with gpupool.Pool(1) as pool:
            for change in changes:
                assert [pool.apply(read) for _ in range(3)] == [repr(table)] * 3
                change()
            table = {"n": 0}
            def count(): table["n"] += 1; return table["n"]
            assert [pool.apply(count) for _ in range(3)] == [1, 2, 3]
            table = {"n": 0}  # equal, but another object
            assert [pool.apply(count) for _ in range(3)] == [1, 2, 3]
            table["lock"] = threading.Lock()
            assert pool.apply(lambda: sorted(table)) == ["lock", "n"]
    """)


def test_globals_are_untied_when_an_equal_copy_takes_a_shared_objects_place(script):
    script("""
        import gpupool
        def are_tied(): return table["row"] is row
        def grow(): row.append(1); return len(table["row"])
        for first in lambda: table, lambda: row:
            row = [0]
            table = {"row": row}
            with gpupool.Pool(1) as pool:
                pool.apply(first)
                assert [pool.apply(grow) for _ in range(3)] == [2, 3, 4]
                table["row"] = list(row)
                assert not pool.apply(are_tied)
    """)


def test_a_shared_handle_is_its_own_copy_and_cannot_be_saved(run):
    run(
        """
        import copy, pickle, pytest
        handle = gpupool.share(bytes(1 << 20))
        assert copy.copy(handle) is copy.deepcopy([handle])[0] is handle
        assert repr(handle).startswith("<gpupool.Shared, 1048")
        with pytest.raises(TypeError, match="pickle handle.get"):
            pickle.dumps(handle)
        """
    )


def test_numpys_functions_draw_from_the_workers_global_generator(run):
    need("numpy")
    run(
        """
        import numpy
        from numpy.random import rand, seed
        def draw(function):
            numpy.random.seed(5)
            return function(), rand()
        assert pool.apply(draw, (rand,)) == draw(rand)
        """
    )


def test_a_class_keeps_the_keywords_that_it_unpacked(run, tmp_path):
    (tmp_path / "plugins.py").write_text(
        "class Base:\n    known = {}\n    def __init_subclass__(cls, name): cls.known[name] = cls.__name__\n"
    )
    run(
        """
        import plugins
        options = {"name": "mine"}
        class Mine(plugins.Base, **options): pass
        assert pool.apply(lambda: Mine.known) == {"mine": "Mine"}
        """
    )


def test_a_message_does_not_reset_a_constant_that_only_its_receiver_has_changed(script):
    script("""
        import gc, gpupool
        class Holder:
            model = None
            def look(self):
                return Holder.model
        def child(pipe):
            Holder.model = "loaded"
            pipe.send(pipe.recv().look())
        ours, theirs = gpupool.Pipe()
        process = gpupool.Process(target=child, args=[theirs])
        process.start()
        gc.collect()
        ours.send(Holder())
        assert ours.recv() == "loaded"
        process.join()
    """)
