"""Imports that are made ahead of the workers: beside the script's own, and for replacements."""

import os
import textwrap

import pytest
from helpers import need, notes

RUN = ["-m", "gpupool", "run"]
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="with one core nothing is started early")

SERVERS = """
import multiprocessing, os, psutil
def servers():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return {child.pid for child in children if "gpupool._spawn.server" in " ".join(child.cmdline())}
"""


@two_cores
@pytest.mark.parametrize("first_line", ["", "import gpupool; gpupool.start(); gpupool.install()"], ids=["run", "start"])
def test_the_template_that_starts_with_the_scripts_import_serves_its_pool(script, first_line):
    need("numpy")
    source = f"""
        {first_line}
        os.environ["OMP_NUM_THREADS"] = "3"
        import numpy
        early = servers()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with multiprocessing.Pool(1) as pool:
            assert pool.apply(os.getppid) in early
            assert pool.map(os.getenv, ["OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"]) == ["3", ""]
    """
    script(SERVERS + textwrap.dedent(source), python_args=[] if first_line else RUN)


@two_cores
def test_an_early_template_is_ended_if_the_script_changes_what_it_read(script):
    need("numpy")
    source = """
        from helpers import wait_until
        import numpy
        (early,) = servers()
        os.environ["OMP_NUM_THREADS"] = "3"
        with multiprocessing.Pool(1) as pool:
            server = pool.apply(os.getppid)
            assert psutil.Process(server).environ()["OMP_NUM_THREADS"] == "3"
            assert server != early and wait_until(lambda: servers() == {server})
    """
    script(SERVERS + textwrap.dedent(source), python_args=RUN, env={"OMP_NUM_THREADS": "1"})


def test_a_script_that_makes_no_pool_ends_quietly(script):
    need("numpy")
    done = script("import numpy; print('done')", python_args=["-X", "dev", *RUN])
    assert (done.stdout, done.stderr) == ("done\n", "")


def test_install_leaves_the_engine_to_be_imported_beside_the_template(script):
    source = """
        import concurrent.futures, multiprocessing, sys
        def loaded():
            return {"cloudpickle", "gpupool._pool.engine"} & sys.modules.keys()
        assert not loaded()
        with concurrent.futures.ProcessPoolExecutor(1) as executor:
            assert list(executor.map(lambda _: loaded(), [0])) == [{"cloudpickle"}]
    """
    script(source, python_args=RUN)


@pytest.mark.parametrize("first_use", ["use()", "mp.Lock()", "mp.Manager().shutdown()", "pool = mp.Pool(1)"])
@pytest.mark.parametrize("mp", ["gpupool", "multiprocessing"])
def test_a_first_use_while_a_test_patches_sys_modules_spoils_nothing(script, mp, first_use):
    source = f"""
        import sys, {mp} as mp
        from unittest import mock

        class Item: ...

        def use():
            queue = mp.Queue()
            with mp.Pool(1) as pool:
                assert pool.apply(lambda: queue.put(Item()) or "sent") == "sent" and type(queue.get()) is Item

        pool = None
        with mock.patch.dict(sys.modules, numpy=None):
            {first_use}
        assert pool is None or pool.map(lambda item: type(item), [Item()]) == [Item]
        use()
        mp.Manager().shutdown()
        first = sys.modules.pop("json")
        assert __import__("json") is not first
    """
    assert script(source, python_args=[] if mp == "gpupool" else RUN).stderr == ""


def test_a_users_module_with_a_name_like_ours_can_be_imported_again(script, tmp_path):
    (tmp_path / "gpupool_settings.py").write_text("print('run')")
    source = "import gpupool, gpupool_settings, sys; del sys.modules['gpupool_settings']; import gpupool_settings"
    assert script(source).stdout == "run\nrun\n"


def test_a_warning_points_into_a_users_module_with_a_name_like_ours(script, tmp_path):
    (tmp_path / "gpupool_jobs.py").write_text("from gpupool._errors import warn_once\nwarn_once('mind this')")
    assert "gpupool_jobs.py:2: RuntimeWarning" in script("import gpupool_jobs").stderr


def test_a_pool_waits_for_a_framework_that_another_thread_is_importing(script):
    need("torch")
    source = """
        import gpupool, sys, threading
        from helpers import wait_until
        gpupool.start()
        threading.Thread(target=__import__, args=["torch"]).start()
        wait_until(lambda: "torch" in sys.modules)
        with gpupool.Pool(1) as pool:
            assert hasattr(sys.modules["torch"], "compile") and pool.apply(abs, [-1]) == 1
    """
    assert script(source).stderr == ""


@pytest.fixture
def with_framework(script, tmp_path, eight_gpus):
    """Run a script that counts its probes for GPUs, after `start`. Its "cupy" has the given top level."""

    def run(top_level, source, **how):
        (tmp_path / "cupy.py").write_text(textwrap.dedent(top_level))
        head = """
            import gpupool, psutil, pytest, sys
            probes = []
            sys.addaudithook(lambda event, args: event == "subprocess.Popen" and "-S" in args[1] and probes.append(1))
            gpupool.start()
        """
        return script(textwrap.dedent(head) + textwrap.dedent(source), python_args=["-X", "dev"], **how)

    return run


OUTLASTS_THE_PROBE = """
    import psutil
    from helpers import wait_until
    wait_until(lambda: any(child.status() == "zombie" for child in psutil.Process().children()))
    raise ImportError  # so that no worker is asked to use it
"""


@two_cores
def test_gpus_are_listed_while_the_script_imports_a_framework(with_framework):
    source = """
        import os
        with pytest.raises(ImportError):
            import cupy
        os.environ["CUDA_VISIBLE_DEVICES"] = "5,2"
        assert probes == [1]
        with gpupool.Pool(2) as pool:
            assert pool.broadcast(lambda: gpupool.current_worker().gpus) == [("5",), ("2",)]
        assert probes == [1]
    """
    assert with_framework(OUTLASTS_THE_PROBE, source).stderr == ""


@two_cores
def test_a_driver_that_fails_early_is_reported_by_the_pool(with_framework):
    source = """
        with pytest.raises(ImportError):
            import cupy
        with pytest.warns(RuntimeWarning, match="driver fails to start"):
            gpupool.Pool(1).terminate()
    """
    assert with_framework(OUTLASTS_THE_PROBE, source, env={"SIM_MACHINE": "broken"}).stderr == ""


@two_cores
def test_a_quick_import_neither_waits_for_the_probe_nor_leaves_it(with_framework):
    source = """
        with pytest.raises(ImportError):
            import cupy
        assert probes == [1] and all("-S" not in child.cmdline() for child in psutil.Process().children())
        with gpupool.Pool(devices="all") as pool:
            assert len(pool.status().workers) == 8
    """
    assert with_framework("raise ImportError", source).stderr == ""


def test_a_script_that_watches_its_children_gets_no_early_probe(with_framework):
    source = """
        import signal
        signal.signal(signal.SIGCHLD, lambda *_: None)
        with pytest.raises(ImportError):
            import cupy
        assert not probes
    """
    with_framework("raise ImportError", source)


@pytest.fixture
def with_package(script, tmp_path):
    """Run a script beside a stand-in for a vetted package, which notes each import of it."""
    package = tmp_path / "site-packages" / "torchmetrics"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from torchmetrics.core import *")
    (package / "core.py").write_text(
        textwrap.dedent(f"""
            import logging, os, random
            with open({str(tmp_path / "imports")!r}, "a") as file:
                file.write("import ")
            IMPORTER, MODE, generator = os.getpid(), os.getenv("MODE"), random.Random()
            random.random()
            log = logging.getLogger("torchmetrics")
            if not logging.root.handlers:
                log.addHandler(logging.StreamHandler())
                log.propagate = False
        """)
    )
    start = f"import os, sys, gpupool\nsys.path.insert(0, {str(package.parent)!r})\n"
    return lambda source: script(start + textwrap.dedent(source))


def test_replacements_share_one_import_of_a_vetted_package_but_not_its_random_numbers(with_package, tmp_path):
    done = with_package("""
        import logging
        logging.basicConfig(format="logged %(message)s")
        import torchmetrics
        def task(_):
            torchmetrics.log.warning("once")
            return torchmetrics.IMPORTER, torchmetrics.generator.random()
        with gpupool.Pool(1, maxtasksperchild=1) as pool:
            importers, draws = zip(*[pool.apply(task, (n,)) for n in range(4)])
        assert len(set(importers[1:])) == 1 and len(set(draws)) == 4
    """)
    assert len(notes(tmp_path / "imports")) == 3  # the script, the first worker and the branch
    assert done.stderr == "logged once\n" * 4


def test_the_numbers_that_a_vetted_package_draws_on_import_are_not_the_tasks(with_package):
    with_package("""
        import random, torchmetrics
        def task():
            import torchmetrics
            return random.random()
        with gpupool.Pool(1, lambda: random.seed(0), maxtasksperchild=1) as pool:
            assert [pool.apply(task) for _ in range(3)] == [random.Random(0).random()] * 3
    """)


def test_a_preload_sees_a_variable_that_was_set_after_the_early_start(with_package):
    with_package("""
        gpupool.start(preload=["torchmetrics"])
        os.environ["MODE"] = "late"
        with gpupool.Pool(1, preload=["torchmetrics"]) as pool:
            assert pool.apply(lambda: sys.modules["torchmetrics"].MODE) == "late"
            server = pool.apply(os.getppid)
        os.environ["TRIAL"] = "2"
        with gpupool.Pool(1, preload=["torchmetrics"]) as pool:
            assert pool.apply(os.getppid) == server
    """)


def test_a_child_has_the_niceness_and_the_group_that_its_parent_has_now(script):
    script("""
        import os, gpupool
        def state():
            return os.nice(0), os.getegid()
        with gpupool.Pool(1) as pool:
            pool.apply(state)
        for change in (lambda: os.nice(1)), (lambda: os.geteuid() or os.setegid(12345)):
            change()
            with gpupool.Pool(1) as pool:
                assert pool.apply(state) == state()
    """)


def test_a_package_that_no_worker_imports_is_not_imported_for_them(with_package, tmp_path):
    with_package("""
        from torchmetrics import MODE
        with gpupool.Pool(1, maxtasksperchild=1) as pool:
            assert not any(pool.apply(lambda: "torchmetrics" in sys.modules) for _ in range(3))
    """)
    assert len(notes(tmp_path / "imports")) == 1


@pytest.mark.parametrize(
    "option", ["initializer=set_mode", "setup=set_mode", "environ={'MODE': 'own'}"], ids=lambda text: text[:5]
)
def test_a_replacement_imports_with_the_variables_that_the_first_worker_had(with_package, option):
    with_package(f"""
        from torchmetrics import MODE
        def set_mode():
            os.environ["MODE"] = "own"
        def task():
            import torchmetrics
            return torchmetrics.MODE
        with gpupool.Pool(1, maxtasksperchild=1, {option}) as pool:
            assert [pool.apply(task) for _ in range(3)] == ["own"] * 3
    """)


def test_a_replacement_imports_with_the_parents_present_variables(with_package):
    with_package("""
        import torchmetrics
        with gpupool.Pool(1, maxtasksperchild=1) as pool:
            for mode in "ab":
                os.environ["MODE"] = mode
                pool.apply(lambda: torchmetrics.MODE)  # its worker may have started before the change
                assert pool.apply(lambda: torchmetrics.MODE) == mode
    """)


@pytest.mark.parametrize("last", ["", "import wave"])
def test_one_hint_names_preload_when_replacements_spend_seconds_importing(script, tmp_path, last):
    # The module moves the clock on, so that the test need not spend the seconds.
    (tmp_path / "heavy.py").write_text(
        f"import time, colorsys\nreal = time.thread_time\ntime.thread_time = lambda: real() + 5\n{last}"
    )
    source = """
        import sys, gpupool
        with gpupool.Pool(1, maxtasksperchild=1, preload=sys.argv[2:]) as pool:
            for _ in range(int(sys.argv[1])):
                pool.apply(exec, ("import heavy", {}))
    """
    assert script(source, 3).stderr.count("preload=['heavy']") == 1
    assert script(source, 1).stderr == script(source, 3, "heavy").stderr == ""
    with open(tmp_path / "heavy.py", "a") as file:
        file.write("\nraise ImportError")
    assert script(source.replace('"import heavy"', '"try: import heavy\\nexcept ImportError: pass"'), 3).stderr == ""


def test_timing_a_replacements_imports_does_not_show_in_their_specs(script):
    script("""
        import importlib.machinery, importlib.util, gpupool
        with gpupool.Pool(1, maxtasksperchild=1) as pool:
            specs = pool.map(importlib.util.find_spec, ["pluggy", "iniconfig", "psutil"], 1)
        assert [type(spec.loader) for spec in specs] == [importlib.machinery.SourceFileLoader] * 3
    """)


def test_a_dropped_process_closes_its_descriptors_and_runs_no_python_code(script):
    source = """
        import gc, os, sys, gpupool
        def finished():
            process = gpupool.Process(target=int, threads=1)
            process.start()
            process.join()
            return process
        finished()
        gc.collect()
        before = os.listdir("/proc/self/fd")
        process, calls = finished(), []
        popen = process._popen  # the standard library has a finalizer of its own for the process
        del process
        gc.collect()
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        del popen
        sys.setprofile(None)
        assert not calls and os.listdir("/proc/self/fd") == before, calls
    """
    assert script(source, python_args=["-X", "dev"]).stderr == ""
