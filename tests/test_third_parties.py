"""Notebooks, the REPL and other people's packages, as they are."""

import subprocess
import sys

import pytest
from helpers import need


def test_a_real_kernel_runs_a_notebook(script):
    need("ipykernel")
    need("jupyter_client")
    # In a script, as the client's event loop and sockets last for as long as its process.
    script("""
        import helpers
        from jupyter_client.manager import start_new_kernel
        manager, client = start_new_kernel(startup_timeout=90)

        def cell(source, when_printed=None):
            shown = []
            def take(message):
                content = message["content"]
                shown.append(content.get("text") or "\\n".join(content.get("traceback", [])))
                if when_printed and content.get("text"):
                    when_printed()
            client.execute_interactive(source, output_hook=take, timeout=60, stop_on_error=False)
            return "".join(shown)

        try:
            assert cell("import gpupool, time\\npool = gpupool.Pool(2)\\ndef f(x): return x + 1") == ""
            assert cell("print(pool.map(f, [1]))") == "[2]\\n"
            assert cell("def f(x): return print('from a worker') or x * 10") == ""
            assert cell("print(pool.map(f, [1]))") == "from a worker\\n[10]\\n"
            assert cell("p = gpupool.Process(target=f, args=(1,)); p.start(); p.join()") == "from a worker\\n"
            cell("def g(x):\\n    return 1 / x  # quoted from the cell")
            assert "1 / x  # quoted from the cell" in cell("pool.apply(g, (0,))")
            once = iter([manager.interrupt_kernel])
            shown = cell("pool.map(lambda x: print(x) or time.sleep(1000), range(50))", lambda: next(once, int)())
            assert "KeyboardInterrupt" in shown
            assert cell("print(pool.broadcast(abs, (-1,)))").endswith("[1, 1]\\n")
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    """)


def test_the_repl_works():
    lines = [
        "import gpupool",
        "pool = gpupool.Pool(1)",
        "f = lambda: k",
        "k = 1",
        "pool.apply(f)",
        "k = 2",
        "pool.apply(f)",
    ]
    done = subprocess.run([sys.executable, "-iq"], input="\n".join(lines) + "\n", capture_output=True, text=True)
    assert done.stdout == "1\n2\n"
    assert "Traceback" not in done.stderr


def test_gymnasiums_async_vector_env_takes_a_local_factory(script):
    need("gymnasium")
    source = """
        import os, sys, gymnasium as gym, gpupool
        def main():
            class Doubled(gym.RewardWrapper):
                def reward(self, reward): return 2 * reward
                def parent(self): return os.getppid()
            factories = [lambda: Doubled(gym.make("CartPole-v1"))] * 2
            envs = gym.vector.AsyncVectorEnv(factories, context=sys.argv[1] or None)
            envs.reset(seed=0)
            print(envs.step([0, 1])[1], os.getpid() in envs.call("parent"))
            envs.close()
        main()
    """
    for done in script(source, "", python_args=["-m", "gpupool", "run"]), script(source, "gpupool"):
        assert (done.stdout, done.stderr) == ("[2. 2.] False\n", "")


def test_a_test_module_crosses_under_pytests_importlib_mode(tmp_path):
    (tmp_path / "test").mkdir()  # which is also the name of one of Python's packages
    (tmp_path / "test" / "test_mine.py").write_text(
        "import gpupool\n"
        "def double(n): return 2 * n\n"
        "def test_pool():\n"
        "    with gpupool.Pool(1) as pool: assert pool.map(double, [1]) == [2]\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "--import-mode=importlib", "--rootdir=."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("name", ["plugin", "package.plugin"])
def test_a_module_loaded_by_path_is_not_mistaken_for_another_of_its_name(script, tmp_path, name):
    for path, answer in {"plugin.py": 1, "package/plugin.py": 2, "elsewhere/chosen.py": 3}.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(f"def answer(): return {answer}")
    source = """
        import importlib.util, sys, gpupool
        spec = importlib.util.spec_from_file_location(sys.argv[1], "elsewhere/chosen.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        with gpupool.Pool(1) as pool:
            print(pool.apply(module.answer))
    """
    assert script(source, name).stdout == "3\n"


UNDER_RUN = ["-m", "gpupool", "run"]


def test_a_task_in_a_notebook_displays_draws_bars_and_runs_magics(script, tmp_path):
    need("ipykernel")
    need("ipywidgets")
    script("""
        import textwrap
        from jupyter_client.manager import start_new_kernel
        manager, client = start_new_kernel(startup_timeout=90)

        def cell(source):
            messages = []
            client.execute_interactive(textwrap.dedent(source), output_hook=messages.append, timeout=60)
            shown = [(message["msg_type"], message["content"]) for message in messages]
            assert "error" not in dict(shown), "\\n".join(dict(shown)["error"]["traceback"])
            text = "".join(content["text"] for kind, content in shown if kind == "stream")
            return text, [(kind, content["data"].get("text/html")) for kind, content in shown if "display" in kind]

        try:
            cell("import gpupool; pool = gpupool.Pool(1); Out = 'mine'")
            assert cell('''
                class Rich:
                    def _repr_html_(self): return f"<b>{Out}</b>"
                pool.apply(lambda: display(Rich()))
                process = gpupool.Process(target=display, args=(Rich(),))
                process.start()
                process.join()
            ''')[1] == [("display_data", "<b>mine</b>")] * 2
            assert cell('''
                def update():
                    from IPython.display import HTML, display
                    display(HTML("1"), display_id=True).update(HTML("2"))
                with gpupool.Pool(1) as other: other.apply(update)
            ''')[1] == [("display_data", "1"), ("update_display_data", "2")]
            assert cell('''
                from tqdm.notebook import tqdm, trange
                pool.apply(lambda: sum(tqdm(range(3), ncols="50%")) + sum(trange(4)))
            ''')[0].count("100%") >= 2
            assert "CPU times" in cell('''
                PREFIX, twice = "made", lambda n: 2 * n
                def magics(n):
                    !touch {PREFIX}-$n
                    %time twice(n)
                    lines = !echo {twice(n)}
                    return list(lines)
                assert pool.apply(magics, [7]) == ["14"]
            ''')[0]
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    """)
    assert (tmp_path / "made-7").exists()


@pytest.mark.parametrize("first", ["", "tqdm.set_lock(multiprocessing.RLock())", "gpupool.install()"])
def test_tqdms_lock_crosses_excludes_and_survives_its_holders_death(script, first):
    script(f"""
        import multiprocessing, os, gpupool
        from tqdm import tqdm
        {first}
        def die():
            with tqdm.get_lock():
                os._exit(1)
        def draw():
            return sum(tqdm(range(3)))
        lock = tqdm.get_lock()
        for _ in range(2):
            with gpupool.Pool(1, tqdm.set_lock, (lock,)) as pool:
                pool.map(lambda _: die(), [0], return_exceptions=True)
                assert pool.apply(draw) == draw() == 3
                with tqdm.get_lock():
                    waiting = pool.apply_async(draw)
                    waiting.wait(0.2)
                    assert not waiting.ready()
                assert waiting.get() == 3
    """)


def test_a_lock_set_for_one_class_of_bar_covers_the_others(script):
    script("""
        import gpupool, tqdm.auto
        with gpupool.Pool(1, tqdm.auto.tqdm.set_lock, (tqdm.auto.tqdm.get_lock(),)) as pool:
            assert pool.apply(lambda: tqdm.tqdm.get_lock() is tqdm.auto.tqdm.get_lock())
    """)


def test_joblibs_multiprocessing_backend_runs_and_keeps_memmaps_shared(script):
    need("joblib")
    source = """
        import dataclasses, os, numpy as np
        from joblib import Parallel, delayed
        SCALE = 10
        @dataclasses.dataclass
        class Result:
            value: int
        def work(out, i):
            out[i] = i * SCALE
            return Result(i), os.getppid()
        out = np.memmap("out", "i8", "w+", shape=3)
        results, parents = zip(*Parallel(2, backend="multiprocessing")(delayed(work)(out, i) for i in range(3)))
        print(results == (Result(0), Result(1), Result(2)), out.tolist(), os.getpid() in parents)
    """
    assert script(source, python_args=UNDER_RUN).stdout == "True [0, 10, 20] False\n"


def test_the_multiprocess_package_is_taken_over(script):
    need("multiprocess")
    source = """
        import os, multiprocess as mp, multiprocess.managers, multiprocess.pool
        forks = []
        os.register_at_fork(before=lambda: forks.append(1))
        def report(queue, lock):
            with lock:
                queue.put(mp.current_process().name)
        queue = mp.Queue()
        process = mp.Process(target=report, args=(queue, mp.Lock()), name="theirs")
        process.start()
        assert queue.get() == "theirs"
        process.join()
        for make in mp.Pool, mp.get_context("spawn").Pool, mp.pool.Pool:
            with make(1) as pool:
                assert pool.map(lambda x: (x, len(mp.current_process()._identity)), [1]) == [(1, 1)]
        with mp.managers.SyncManager() as manager, mp.Pool(1) as pool:
            assert pool.apply(len, [manager.list([1])]) == 1
        assert not forks
        with mp.get_context("fork").Pool(1) as pool:
            assert pool.apply(len, [forks]) == 1
    """
    assert script(source, python_args=UNDER_RUN).stderr == ""


def test_a_map_over_a_hugging_face_dataset_does_not_fork(script, tmp_path):
    need("datasets")
    source = """
        import os, datasets
        os.register_at_fork(before=lambda: print("forked"))
        datasets.disable_progress_bars()
        factor = 2
        rows = datasets.Dataset.from_dict({"x": [1, 2]}).map(lambda row: {"y": row["x"] * factor}, num_proc=1)
        print(list(rows["y"]))
    """
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    assert script(source, python_args=UNDER_RUN, env=offline).stdout == "[2, 4]\n"


def test_any_other_fork_after_cuda_has_started_gets_one_warning(script, eight_gpus, tmp_path):
    (tmp_path / "library.py").write_text(
        "import multiprocessing\ndef work():\n    multiprocessing.get_context('fork').Pool(2).terminate()"
    )
    source = """
        import subprocess, sys, library, simcuda
        library.work()
        simcuda.init()
        subprocess.run(["true"], preexec_fn=int)
        print("and now", file=sys.stderr)
        library.work()
        library.work()
    """
    before, after = script(source, python_args=UNDER_RUN).stderr.split("and now")
    assert (before, after.count("library forks this process after CUDA"), after.count("gpupool:")) == ("", 1, 1)
    assert "library.py, line 3" in after


def test_a_transformers_model_gives_its_hidden_states_in_a_worker(script):
    need("transformers")
    script("""
        import gpupool
        with gpupool.Pool(1) as pool:
            import torch
            from transformers import BertConfig, BertModel
            sizes = dict(hidden_size=4, intermediate_size=4, num_hidden_layers=2, num_attention_heads=1, vocab_size=4)
            def count(model):
                return len(model(torch.ones(1, 2, dtype=int), output_hidden_states=True).hidden_states)
            assert pool.apply(count, [BertModel(BertConfig(**sizes))]) == 3
    """)
