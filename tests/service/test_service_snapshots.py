"""The script's globals in a replica. An update happens everywhere or nowhere, and a replacement answers the same."""

import textwrap

import pytest
from helpers import need

PRELUDE = """
import gpupool, os, pytest, signal, warnings

warnings.simplefilter("error")

class Part:
    def __init__(self, *parts):
        self.parts, self.weight, self.is_prepared = parts, 1, False

    def prepare(self):
        for part in self, *self.parts:
            part.is_prepared = True
        return self

def check(service, expected, item=0):
    assert service(item) == expected, (service(item), expected)
    os.kill(service.status().workers[0].pid, signal.SIGKILL)
    assert service(item) == expected, ("the replacement", service(item), expected)
"""


@pytest.fixture
def run(script):
    def run(source):
        assert not script(PRELUDE + textwrap.dedent(source)).stderr

    return run


def test_an_update_is_a_snapshot_that_reaches_every_replica_and_its_replacements(script):
    source = """
        import faults, gpupool, os, signal

        def scale(batch):
            return [(factor * int(n), table) for n in batch]

        class FailsInOneReplica:
            def __init__(self, how):
                self.how = how

            def __reduce__(self):
                return load, (self.how,)

        def load(how):
            if gpupool.current_worker().index:
                faults.die(how) if how else 1 / 0

        def check(expected):
            assert service.map([1] * 40) == [(expected, None)] * 40

        factor, table = 1, None
        with gpupool.Service(scale, 2, max_batch=2) as service:
            factor = 2
            check(1)
            service.update(scale)
            check(2)
            for how, error in (None, ZeroDivisionError), ("abort", gpupool.WorkerDiedError):
                factor, table = 3, FailsInOneReplica(how)
                try:
                    service.update(scale)
                except error:
                    check(2)
                else:
                    raise SystemExit("it was accepted")
            service.wait_ready()
            for worker in service.status().workers:
                os.kill(worker.pid, signal.SIGKILL)
            check(2)
            table = None
            service.update(scale)
            check(3)
    """
    script(source)


def test_what_the_initializer_made_outlasts_an_update(script):
    source = """
        import gpupool

        offset = None

        def load(value):
            global offset
            offset = value

        with gpupool.Service(lambda batch: batch + offset, 1, load, (5,)) as service:
            assert service(1) == 6
            service.update(lambda batch: batch - offset)
            assert service(1) == -4
    """
    assert not script(source).stderr


def test_an_object_of_the_users_module_can_be_updated(script, tmp_path):
    (tmp_path / "models.py").write_text(
        "class Scale:\n    def __call__(self, batch):\n        return batch * self.factor\n\nmodel = Scale()\n"
    )
    source = """
        import gpupool
        from models import model

        model.factor = 1
        with gpupool.Service(model) as service:
            for factor in 2, 3, 2:
                before, model.factor = model.factor, factor
                assert service(1) == before
                service.update(model)
                assert service(1) == factor
    """
    script(source)


@pytest.mark.parametrize("collate", ["None", "list"])
def test_an_item_does_not_change_the_globals_of_func(script, collate):
    source = f"""
        import gpupool

        SCALE = 1

        class Request:
            offset = 0

            def scaled(self):
                return SCALE

        def func(batch):
            return [SCALE + Request.offset for _ in batch]

        with gpupool.Service(func, collate={collate}) as service:
            SCALE, Request.offset = 2, 10
            assert [service(0), service(Request()), service(0)] == [1, 1, 1]
            service.update(func)
            assert [service(0), service(Request()), service(0)] == [12, 12, 12]
    """
    script(source)


def test_neither_an_item_nor_a_failed_update_changes_the_globals_of_collate(script):
    script("""
        import gpupool, pytest
        SCALE = 1
        class Item:
            def scaled(self):
                return SCALE
        class Corrupt:
            def __reduce__(self):
                return int, ("corrupt",)
        with gpupool.Service(lambda batch: batch, collate=lambda items: [SCALE] * len(items)) as service:
            SCALE, weights = 100, Corrupt()
            assert [service(item) for item in (0, Item(), 0)] == [1, 1, 1]
            with pytest.raises(Exception, match="corrupt"):
                service.update(lambda batch: (SCALE, weights))
            assert service(0) == 1
            service.update(lambda batch: [(scale, SCALE) for scale in batch])
            assert service(0) == service(Item()) == (100, 100)
    """)


def test_what_a_replica_has_made_of_an_unchanged_global_outlasts_items_and_updates(script):
    script("""
        import gc, gpupool
        gc.set_threshold(1)
        WORDS = {}
        class Holder:
            model, calls = None, 0
        class Item:
            def model(self):
                return Holder.model, Holder.calls
        def load():
            WORDS["a"], Holder.model = 1, "loaded"
        def func(batch):
            Holder.calls += 1
            return [(WORDS.get("a"), Holder.model, Holder.calls)]
        with gpupool.Service(func, initializer=load) as service:
            for calls in 1, 3, 5:
                gc.collect()
                assert [service(0), service(Item())] == [(1, "loaded", calls), (1, "loaded", calls + 1)]
                service.update(func)
            Holder.calls = 100
            assert service(Item()) == (1, "loaded", 7)
            service.update(func)
            assert [service(item)[2] for item in (0, Item(), 0)] == [101, 102, 103]
    """)


@pytest.mark.parametrize(("prepared", "expected"), [("model", (True, True, True)), ("encoder", (False, True, True))])
def test_globals_that_share_parts_do_so_for_the_initializer_and_func(run, prepared, expected):
    run(f"""
        encoder = Part()
        model = Part(encoder)
        def func(batch):
            return [(model.is_prepared, encoder.is_prepared, model.parts[0] is encoder)]
        with gpupool.Service(func, initializer=lambda: {prepared}.prepare()) as service:
            check(service, {expected})
            service.update(func)
            check(service, {expected})
    """)


@pytest.mark.parametrize("changed", ["model", "encoder"])
def test_a_changed_global_still_shares_its_parts_with_an_unchanged_one(run, changed):
    run(f"""
        encoder = Part()
        model = Part(encoder)
        def func(batch):
            return [(model.weight, encoder.weight, model.parts[0] is encoder)]
        with gpupool.Service(func) as service:
            for {changed}.weight in 2, 3:
                service.update(func)
                check(service, func(0)[0])
    """)


def test_a_failed_update_leaves_what_the_replica_had_made_of_its_globals(run):
    run("""
        model, calls = Part(), 0
        class Holder:
            state = None
        class Corrupt:
            def __reduce__(self):
                return int, ("corrupt",)
        def load():
            model.prepare()
            Holder.state = "loaded"
        def func(batch):
            global calls
            calls += 1
            return [(model.is_prepared, model.weight, Holder.state, calls)]
        with gpupool.Service(func, initializer=load) as service:
            assert service(0) == (True, 1, "loaded", 1)
            model.weight, Holder.state, corrupt = 2, "changed", Corrupt()
            with pytest.raises(Exception, match="corrupt"):
                service.update(lambda batch: (func, corrupt))
            assert service(0) == (True, 1, "loaded", 2)
    """)


@pytest.mark.parametrize("start", ["loaded = None", ""])
def test_an_update_starts_afresh_the_globals_that_func_assigns(run, start):
    run(f"""
        PATH = "first"
        {start}
        def func(batch):
            global loaded
            try:
                loaded = loaded or PATH
            except NameError:
                loaded = PATH
            return [loaded]
        with gpupool.Service(func) as service:
            assert service(0) == "first"
            PATH = "second"
            service.update(func)
            check(service, "second")
    """)


def test_an_update_starts_them_afresh_where_the_replica_has_run_the_script(script):
    script("""
        import gpupool
        PATH, loaded = "first", None
        def func(batch):
            global loaded
            loaded = loaded or PATH
            return [loaded]
        if __name__ == "__main__":
            with gpupool.Service(func, script_mode="import") as service:
                assert service(0) == "first"
                PATH = "second"
                service.update(func)
                assert service(0) == "second"
    """)


def test_an_update_drops_what_the_old_func_cached_or_did_in_place(run):
    run("""
        import functools
        PATH, cache, model, is_merged = "first", {}, Part(), False
        @functools.cache
        def load():
            return PATH
        class Holder:
            path = None
            @staticmethod
            @functools.cache
            def load():
                return PATH
        def func(batch):
            global is_merged
            if not is_merged:
                model.weight, is_merged = model.weight + 1, True
            Holder.path = Holder.path or PATH
            return [(load(), Holder.load(), Holder.path, cache.setdefault(0, PATH), model.weight)]
        with gpupool.Service(func) as service:
            assert service(0) == (*["first"] * 4, 2)
            for PATH in "second", "third":
                service.update(func)
                check(service, (*[PATH] * 4, 2))
    """)


def test_an_update_keeps_a_global_that_loading_func_assigns(run):
    run("""
        session = None
        class Model(Part):
            def __setstate__(self, state):
                global session
                session = state["weight"]
            def __call__(self, batch):
                return [session]
        model = Model()
        with gpupool.Service(model) as service:
            model.weight = 2
            service.update(model)
            check(service, 2)
    """)


def test_an_update_warns_when_it_undoes_the_initializers_work(run):
    run("""
        model = Part()
        def func(batch):
            return [(model.weight, model.is_prepared)]
        with gpupool.Service(func, initializer=lambda: model.prepare()) as service:
            model.weight = 2
            with pytest.warns(RuntimeWarning, match="replaced 'model', which the initializer uses"):
                service.update(func)
            check(service, (2, False))
            model.weight = 1
            service.update(func)
            check(service, (1, False))
    """)


@pytest.mark.parametrize("source", ["model", "given"])
def test_an_update_warns_when_the_initializer_has_taken_a_changed_global(run, source):
    run(f"""
        model = Part()
        def load(given):
            global model
            model = {source}
        def func(batch):
            return [model.weight]
        with gpupool.Service(func, 1, load, (model,)) as service:
            service.update(func)
            model.weight = 2
            with pytest.warns(RuntimeWarning, match="'model' has changed, but update does not send it"):
                service.update(func)
            check(service, 1)
    """)


def test_a_global_that_only_collate_or_the_initializer_names_stays_and_draws_no_warning(run):
    run("""
        words, paths = {"a": 1}, ["a"]
        def collate(items):
            return [words["a"]]
        with gpupool.Service(list, initializer=lambda: paths.pop(), collate=collate) as service:
            words["a"], paths = 2, []
            for func, expected in (list, 1), (lambda batch: words and batch, 2), (list, 1):
                service.update(func)
                check(service, expected)
    """)


def test_a_deleted_global_does_not_go_back_to_the_initializers_value(run):
    run("""
        rate = 1
        def func(batch):
            return [rate]
        with gpupool.Service(func, initializer=lambda: rate) as service:
            rate = 2
            service.update(func)
            del rate
            service.update(func)
            with pytest.raises(NameError, match="rate"):
                service(0)
    """)


def test_what_setup_did_to_a_global_outlasts_items_and_updates(run):
    run("""
        model, table = Part(), Part()
        class Item:
            def look(self):
                return model.is_prepared, table.is_prepared
        def func(batch):
            return [(model.is_prepared, *batch[0].look())]
        with gpupool.Service(func, setup=lambda: (model.prepare(), table.prepare())) as service:
            for _ in range(2):
                check(service, (True, True, True), Item())
                service.update(func)
    """)


def test_a_global_that_only_an_items_methods_name_comes_with_the_item(run):
    run("""
        STATS, SCALE = {"mean": 1}, 1
        class Item:
            def look(self):
                return STATS["mean"], SCALE
        with gpupool.Service(lambda batch: [batch[0].look()]) as service, gpupool.Pool(1) as pool:
            for value in 1, 2, 1:
                STATS["mean"] = SCALE = value
                assert service(Item()) == (value, value)
                STATS["mean"] = SCALE = -value
                assert pool.apply(lambda: service(Item())) == (-value, -value)
    """)


def test_an_update_frees_the_globals_of_earlier_versions(run):
    run("""
        import gc
        def count():
            gc.collect()
            return [sum(type(obj) is Part for obj in gc.get_objects())]
        model = Part()
        with gpupool.Service(lambda batch: model and count()) as service:
            for model.weight in range(3):
                service.update(lambda batch: model and count())
                assert service(0) == 1
            service.update(lambda batch: count())
            assert service(0) == 0
    """)


def test_an_update_frees_a_model_that_is_in_a_reference_cycle(run):
    run("""
        import gc
        class Model(Part):
            def __call__(self, batch):
                return [sum(type(obj) is Model for obj in gc.get_objects())]
        model = Model()
        model.hook = model.prepare
        with gpupool.Service(model, initializer=gc.disable) as service:
            for _ in range(3):
                service.update(model)
                assert service(0) == 1
    """)


def test_an_update_drops_a_function_that_func_gave_a_class(run):
    run("""
        weight = 1
        class Holder:
            def method(self):
                return "kept"
        def func(batch):
            if not hasattr(Holder, "compiled"):
                Holder.compiled = lambda weight=weight: weight
            return [(Holder.compiled(), Holder().method())]
        with gpupool.Service(func) as service:
            assert service(0) == (1, "kept")
            weight = 2
            service.update(func)
            check(service, (2, "kept"))
    """)


def test_an_update_drops_an_attribute_that_func_gave_a_class_and_a_failed_one_does_not(run):
    run("""
        PATH = "first"
        class Holder:
            pass
        class Prepared:
            pass
        class Corrupt:
            def __reduce__(self):
                return int, ("corrupt",)
        def func(batch):
            if not hasattr(Holder, "loaded"):
                Holder.loaded = [PATH]
            Holder.loaded.append(Prepared.mark)
            return [Holder.loaded]
        with gpupool.Service(func, initializer=lambda: setattr(Prepared, "mark", 1)) as service:
            assert service(0) == ["first", 1]
            PATH, corrupt = "second", Corrupt()
            with pytest.raises(Exception, match="corrupt"):
                service.update(lambda batch: (func, corrupt))
            assert service(0) == ["first", 1, 1]
            service.update(func)
            check(service, ["second", 1])
    """)


@pytest.mark.parametrize("make", ["random.Random", "numpy.random.default_rng", "numpy.random.RandomState"])
def test_an_update_does_not_rewind_a_generator_unless_it_has_changed(run, make):
    need("numpy")
    run(f"""
        import numpy, random
        rng, oracle, policy = {make}(0), {make}(0), Part()
        policy.rng = rng
        def func(batch):
            return [(rng.random(), policy.weight, policy.rng is rng)]
        with gpupool.Service(func) as service:
            for policy.weight in range(3):
                service.update(func)
                assert service(0) == (oracle.random(), policy.weight, True)
            policy.rng = rng = {make}(1)
            service.update(func)
            assert service(0)[0] == {make}(1).random()
    """)


def test_a_failed_update_does_not_rewind_a_generator(run):
    run("""
        import random
        rng, oracle = random.Random(0), random.Random(0)
        class Corrupt:
            def __reduce__(self):
                return int, ("corrupt",)
        def func(batch):
            return [rng.random()]
        with gpupool.Service(func) as service:
            assert service(0) == oracle.random()
            with pytest.raises(Exception, match="corrupt"):
                service.update(lambda batch, corrupt=Corrupt(): batch)
            service.update(func)
            assert service(0) == oracle.random()
    """)


@pytest.mark.parametrize("option", ["initializer=lambda: (load(), RATE)", "collate=lambda items: load() and items"])
def test_an_update_warns_when_a_cache_that_stays_depends_on_a_changed_global(run, option):
    run(f"""
        import functools
        PATH, RATE = "first", 1
        @functools.cache
        def load():
            return PATH
        def func(batch):
            return [(load(), RATE)]
        with gpupool.Service(func, {option}) as service:
            RATE = 2
            service.update(func)
            PATH = "second"
            with pytest.warns(RuntimeWarning, match=r"replaced 'PATH', but load\\(\\) keeps"):
                service.update(func)
            service.update(func)
    """)


MODELS = """
import threading

class Model:
    weight = 1

    def __call__(self, batch):
        with lock:
            return [self.weight * RATE]

model, lock, RATE, steps = Model(), threading.Lock(), 1, []

def predict(batch):
    return model(batch)
"""


@pytest.mark.parametrize(
    "func",
    [
        "models.predict",
        "lambda batch: models.model(batch)",
        "functools.partial(predict)",
        "decorate(predict)",
        "imports_it",
    ],
)
@pytest.mark.parametrize(
    ("change", "name"), [("model.weight", "model"), ("RATE", "RATE"), ("Model.weight", "Model.weight")]
)
def test_an_update_warns_of_a_change_that_func_reads_through_a_module(run, tmp_path, func, change, name):
    (tmp_path / "models.py").write_text(MODELS)
    run(f"""
        import functools, models
        from models import predict
        def decorate(inner):
            return lambda batch: inner(batch)
        def imports_it(batch):
            import models as inner
            return inner.predict(batch)
        with gpupool.Service({func}) as service:
            models.steps.append(1)
            service.update({func})
            models.{change} = 2
            with pytest.warns(RuntimeWarning, match="'models.{name}' has changed, but update does not send it"):
                service.update({func})
            service.update({func})
            check(service, 1)
    """)


def test_an_update_warns_of_a_model_that_is_sent_but_rebound_in_its_module_too(run, tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    run("""
        import models
        model = models.model
        def func(batch):
            return [(model.weight, models.predict(batch))]
        with gpupool.Service(func) as service:
            model = models.model = models.Model()
            with pytest.warns(RuntimeWarning, match="'models.model' has changed"):
                service.update(func)
    """)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        ("numpy.ones((4096, 2048))", "data *= 2"),
        ("torch.nn.Linear(4096, 4096)", "data.weight.data += 1"),
        ("dict.fromkeys(range(1_000_000), 1.5)", "data[-1] = 0"),
        ("bytes(64 << 20)", "data += b'more'"),
    ],
)
def test_a_change_to_a_modules_large_data_is_noticed_without_copying_it(run, tmp_path, make, change):
    need("numpy")
    need("torch")
    (tmp_path / "models.py").write_text(f"import numpy, torch\ndata = {make}\ndef predict(batch): return data, batch")
    run(f"""
        import models, tracemalloc
        with gpupool.Service(models.predict) as service:
            tracemalloc.start()
            service.update(models.predict)
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
            models.{change}
            with pytest.warns(RuntimeWarning, match="'models.data' has changed"):
                service.update(models.predict)
    """)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        ("open(__file__)", "readline()"),
        ("numpy.random.default_rng(0)", "random()"),
        ("numpy.memmap(__file__ + '.bin', mode='r+')", "fill(1)"),
        ("logging.getLogger(__name__)", "debug('caches the level')"),
    ],
)
def test_using_a_modules_file_generator_or_logger_draws_no_warning(run, tmp_path, make, use):
    need("numpy")
    (tmp_path / "models.py").write_text(f"import logging, numpy\ndata = {make}\ndef predict(batch): return data, batch")
    (tmp_path / "models.py.bin").write_bytes(bytes(8))
    run(f"""
        import models
        warnings.simplefilter("ignore", ResourceWarning)
        with gpupool.Service(models.predict) as service:
            models.data.{use}
            service.update(models.predict)
    """)


def test_a_modules_object_that_is_sent_draws_no_warning(run, tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    run("""
        import functools, models
        func = functools.partial(lambda model, batch: models.predict(batch), models.model)
        with gpupool.Service(func) as service:
            models.model.weight = 2
            service.update(func)
            check(service, 2)
    """)


@pytest.mark.parametrize("option", ["collate=agent.collate", "initializer=agent.prepare"])
@pytest.mark.parametrize("kind", ["float", "numpy.float64"])
def test_an_update_warns_of_a_changed_number_that_another_method_assigns(run, option, kind):
    need("numpy")
    run(f"""
        import numpy
        epsilon = {kind}(1)
        class Agent(Part):
            def collate(self, items):
                return items
            def decay(self):
                global epsilon
                epsilon /= 2
            def act(self, batch):
                return [epsilon]
        agent = Agent()
        with gpupool.Service(agent.act, {option}) as service:
            service.update(agent.act)
            agent.decay()
            with pytest.warns(RuntimeWarning, match="'epsilon' has changed, but update does not send it"):
                service.update(agent.act)
    """)


@pytest.mark.parametrize("option", ["collate=agent.collate", "initializer=agent.prepare"])
def test_a_constant_that_an_uncalled_method_assigns_has_the_owners_value(run, option):
    run(f"""
        MODE = "train"
        class Agent(Part):
            def collate(self, items):
                return items
            def finish(self):
                global MODE
                MODE = "eval"
        agent = Agent()
        def func(batch):
            return [MODE]
        with gpupool.Service(func, {option}) as service:
            assert service(0) == "train"
            service.update(func)
            check(service, "train")
    """)


def test_an_update_leaves_an_enum_whole(run):
    run("""
        import enum
        class Scale(enum.Enum):
            DOUBLE = 2
            def __call__(self, number):
                return self.value * number
        class Access(int, enum.Flag):
            READ, WRITE, RUN = 1, 2, 4
        def func(batch):
            return [(Scale.DOUBLE(int(n)), int(Access.READ | Access(int(n)))) for n in batch]
        with gpupool.Service(func) as service:
            assert service(2) == (4, 3)
            service.update(func)
            check(service, (8, 5), 4)
    """)


def test_the_initializer_can_set_the_environment_before_it_imports_a_global_module(run, tmp_path):
    (tmp_path / "library.py").write_text("import os\nMODE = os.environ.get('LIBRARY_MODE')")
    run("""
        import library
        def start():
            global library
            os.environ["LIBRARY_MODE"] = "serve"
            import library
        with gpupool.Service(lambda batch: [library.MODE], initializer=start) as service:
            check(service, "serve")
    """)


def test_what_only_the_constructor_of_a_model_reads_draws_no_warning(run, tmp_path):
    (tmp_path / "nets.py").write_text(
        textwrap.dedent("""
            WIDTH = 1
            class Net:
                count = 0
                def __init__(self):
                    Net.count += 1
                    self.width = WIDTH
                def __call__(self, batch):
                    return [self.width]
        """)
    )
    run("""
        import nets
        with gpupool.Service(nets.Net()) as service:
            nets.WIDTH = 5
            service.update(nets.Net())
            check(service, 5)
    """)
