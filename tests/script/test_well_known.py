"""Each well-known setting and registry crosses. A case is the script's top level, and an expression to compare."""

import json
import subprocess
import sys
import textwrap

import pytest
from helpers import need

CASES = {
    "warnings-filters": (
        """
        import warnings, zipfile
        class Mine(UserWarning): pass
        warnings.filterwarnings("ignore", "noisy"), warnings.simplefilter("ignore", Mine)
        def shown():
            with warnings.catch_warnings(record=True) as seen:
                warnings.warn("noisy one"), warnings.warn("other", Mine), warnings.warn("kept")
            return [str(w.message) for w in seen]
        """,
        "shown()",
    ),
    "decimal-context": (
        "import decimal\ndecimal.setcontext(decimal.Context(50, decimal.ROUND_UP, traps=[]))",
        "decimal.Decimal(1) / 3, str(decimal.Decimal(1) / 0)",
    ),
    "locale-numbers": ("import locale\nlocale.setlocale(locale.LC_ALL, 'C.UTF-8')", "locale.setlocale(locale.LC_TIME)"),
    "sys-recursion": ("import sys\nsys.setrecursionlimit(4321)", "sys.getrecursionlimit()"),
    "csv-limit": ("import csv\ncsv.field_size_limit(10**7)", "csv.field_size_limit()"),
    "socket-timeout": ("import socket\nsocket.setdefaulttimeout(7.5)", "socket.getdefaulttimeout()"),
    "copyreg-reducers": (
        "import copyreg, pickle, struct\ncopyreg.pickle(struct.Struct, lambda s: (struct.Struct, (s.format,)))",
        "pickle.loads(pickle.dumps(struct.Struct('<hh'))).size",
    ),
    "signal-alarm": (
        """
        import signal
        rung = []
        signal.signal(signal.SIGALRM, lambda *_: rung.append(1))
        """,
        "signal.raise_signal(signal.SIGALRM), set(rung)",
    ),
    "abc-register": (
        "import numbers, uuid\nfrom collections.abc import Sequence\n@Sequence.register\nclass Rows: pass\n"
        "numbers.Real.register(uuid.UUID)",
        "issubclass(Rows, Sequence), issubclass(uuid.UUID, numbers.Real)",
    ),
    "functools-singledispatch": (
        "from shapes import show\nclass Box: pass\n@show.register\ndef _(x: Box): return 'box'\n"
        "show.register(int, lambda x: 'int')",
        "show(Box()), show(1), show('')",
    ),
    "numpy-options": (
        "import numpy as np\nnp.seterr(divide='raise')\nnp.set_printoptions(threshold=3, formatter={'int': hex})",
        "np.geterr(), str(np.arange(20))",
    ),
    "jax-pytrees": (
        """
        import dataclasses, functools, jax
        from jax import tree_util
        @functools.partial(tree_util.register_dataclass, data_fields=["w"], meta_fields=["name"])
        @dataclasses.dataclass
        class Params:
            w: float
            name: str
        @tree_util.register_pytree_with_keys_class
        class Keyed:
            def tree_flatten_with_keys(self): return [(tree_util.GetAttrKey("k"), 1)], None
            @classmethod
            def tree_unflatten(cls, *_): return cls()
        class Pair: pass
        def initializer(): tree_util.register_pytree_node(Pair, lambda p: ((1, 2), None), lambda *_: Pair())
        initializer()
        """,
        "str(tree_util.tree_leaves_with_path([Params(1.0, 'a'), Keyed(), Pair()]))",
    ),
    "gymnasium-registry": (
        """
        import gymnasium as gym
        from gymnasium.envs.classic_control import CartPoleEnv
        class Mine(CartPoleEnv): pass
        gym.register("Mine-v0", Mine, max_episode_steps=5)
        gym.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=6)
        """,
        "[gym.make(name).spec.max_episode_steps for name in ('Mine-v0', 'Short-v0')]",
    ),
    "matplotlib-rcparams": (
        "import matplotlib, styled\nmatplotlib.use('svg')\nmatplotlib.rc('figure', dpi=300)",
        "styled.__name__, matplotlib.get_backend(), matplotlib.rcParams['figure.dpi']",
    ),
    "pandas-options": (
        """
        import pandas as pd
        pd.set_option("display.max_rows", 3)
        pd.options.display.float_format = "{:.1f}".format
        @pd.api.extensions.register_series_accessor("cells")
        class Cells:
            def __init__(self, series): self.count = series.size
        """,
        "str(pd.Series([1 / 3] * 9)), pd.Series([1, 2]).cells.count",
    ),
    "omegaconf-resolvers": (
        """
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
        def initializer(): OmegaConf.register_new_resolver("one", lambda: 1)
        initializer()
        """,
        "OmegaConf.create({'a': '${twice:${one:}}'}).a",
    ),
    "hydra-config": (
        """
        import hydra
        from hydra.core.hydra_config import HydraConfig
        with hydra.initialize(version_base=None, config_path=None, job_name="mine"):
            config = hydra.compose(overrides=["+name=${hydra:job.name}"], return_hydra_config=True)
        HydraConfig.instance().set_config(config)
        """,
        "HydraConfig.get().job.name, config.name",
    ),
    "yaml-constructors": (
        """
        import re, yaml
        class Point: pass
        yaml.SafeLoader.add_constructor("!up", lambda loader, node: loader.construct_scalar(node).upper())
        yaml.SafeLoader.add_implicit_resolver("!up", re.compile("^q+$"), ["q"])
        yaml.add_representer(Point, lambda dumper, _: dumper.represent_str("point"))
        """,
        "yaml.safe_load('[!up a, qq]'), yaml.dump([Point()])",
    ),
    "absl-flags": (
        """
        from absl import flags
        import flagged
        STEPS = flags.DEFINE_integer("steps", 1, "")
        flags.FLAGS(["script", "--steps=5", "--colour=red"])
        """,
        "flags.FLAGS.steps, STEPS.value, flagged.COLOUR.value",
    ),
    "transformers-verbosity": (
        "import transformers\ntransformers.logging.set_verbosity_error()",
        "transformers.logging.get_verbosity()",
    ),
    "transformers-auto": (
        """
        from transformers import AutoConfig, PretrainedConfig
        class Mine(PretrainedConfig):
            model_type = "mine"
        AutoConfig.register("mine", Mine)
        """,
        "type(AutoConfig.for_model('mine')).__name__",
    ),
}
MODULES = {
    "shapes": "import functools\n@functools.singledispatch\ndef show(x): return 'other'",
    "styled": "import matplotlib\nmatplotlib.rcParams['figure.dpi'] = 50",
    "flagged": "from absl import flags\nCOLOUR = flags.DEFINE_string('colour', 'blue', '')",
}


@pytest.mark.parametrize("name", CASES)
def test_it_holds_in_a_worker(project, name):
    need(name.partition("-")[0])
    top, expression = CASES[name]
    check = f"\ndef task(): return {expression}\ngot = there(task, initializer=initializer)\nassert got == task(), got"
    project("initializer = None\n" + textwrap.dedent(top) + check, **MODULES)


def test_a_metaclass_with_a_reducer_rebuilds_its_own_classes(project):
    project(
        """
        import maker
        assert there(lambda cls: cls.size, maker.Meta(3)) == 3
        """,
        maker="""
            import copyreg
            class Meta(type):
                def __new__(meta, size): return super().__new__(meta, "Made", (), {"size": size})
                def __init__(cls, size): pass
            copyreg.pickle(Meta, lambda cls: (Meta, (cls.size,)))
        """,
    )


def test_an_error_filter_crosses_as_default_but_holds_under_import(project):
    done = project(
        """
        import warnings
        warnings.simplefilter("error", UserWarning)
        def task():
            try: warnings.warn("did not converge")
            except UserWarning: return "stopped"
        if __name__ == "__main__":
            assert there(task) is None and there(task, script_mode="import") == "stopped"
        """
    )
    assert done.stderr.count("UserWarning: did not converge") == 1


def test_torchs_memory_fraction_crosses_but_not_grad_mode_or_the_default_device(project):
    need("torch")
    project(
        """
        import torch
        from unittest import mock
        torch.set_grad_enabled(False), torch.set_default_device("meta")
        started = {"is_initialized": lambda: True, "get_per_process_memory_fraction": lambda: 0.25}
        with mock.patch.multiple(torch.cuda, create=True, current_device=lambda: 0, **started):
            pool = gpupool.Pool(1)
        def task():  # the cap waits for CUDA to start
            cap = mock.Mock()
            with mock.patch.multiple(torch.cuda, device_count=lambda: 1, set_per_process_memory_fraction=cap):
                for action, _ in torch.cuda._queued_calls:
                    if action.__module__ == "gpupool_torch": action()
            return cap.call_args[0], torch.is_grad_enabled(), torch.empty(1).device.type
        with pool: assert pool.apply(task) == ((0.25, 0), True, "cpu")
        """
    )


def test_logurus_records_reach_the_parents_sinks_once(project, tmp_path):
    need("loguru")
    done = project(
        """
        from loguru import logger
        import logs
        logger.level("NOTE", 25)
        logger.add("script.log", format="{level} {extra} {message}", level="NOTE")
        def task():
            logs.__name__
            logger.debug("low")
            logger.bind(run=1).log("NOTE", "from a pool")
        there(task)
        process = gpupool.Process(target=lambda: logger.error("from a process"))
        process.start(); process.join()
        """,
        logs="from loguru import logger\nlogger.remove(0)\nlogger.add('module.log', format='{message}')",
    )
    assert (tmp_path / "script.log").read_text() == "NOTE {'run': 1} from a pool\nERROR {} from a process\n"
    assert (tmp_path / "module.log").read_text() == "low\nfrom a pool\nfrom a process\n"
    assert done.stderr == ""


def test_a_module_that_sets_up_loguru_in_a_task_does_not_double_its_records(project, tmp_path):
    need("loguru")
    project(
        """
        from loguru import logger
        import logs
        there(lambda: __import__("logs").logger.info("once"))
        """,
        logs="from loguru import logger\nlogger.remove()\nlogger.add('module.log', format='{message}')",
    )
    assert (tmp_path / "module.log").read_text() == "once\n"


def test_coverage_counts_the_lines_that_workers_ran(tmp_path):
    need("coverage")
    (tmp_path / "work.py").write_text("def task():\n    return 1\n")
    (tmp_path / "job.py").write_text(
        "import gpupool, work\np = gpupool.Pool(1); p.apply(work.task); p.close(); p.join()"
    )
    (tmp_path / ".coveragerc").write_text("[run]\nconcurrency = multiprocessing\ninclude = work.py\n")
    for step in ["run", "job.py"], ["combine"], ["json"]:
        subprocess.run([sys.executable, "-m", "coverage", *step], cwd=tmp_path, check=True, timeout=100)
    assert json.loads((tmp_path / "coverage.json").read_text())["files"]["work.py"]["executed_lines"] == [1, 2]
