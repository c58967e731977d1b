"""Hung envs, Ctrl-C, envs that fork, and the files of an env that is rebuilt."""

# ruff: noqa: E402
import contextlib
import ctypes
import datetime
import functools
import os
import random
import signal
import time

import pytest
from helpers import is_running, need, note, notes

gym = need("gymnasium")

import numpy as np
from vector_envs import DIE, END, Puppet

import gpupool
from gpupool._ipc import framing
from gpupool._workers.handler import Handler
from gpupool.vector import VectorEnv

restarts = pytest.mark.filterwarnings("ignore:gpupool.*Its envs are rebuilt")
HANG, DAWDLE = 5, 6


class Hangs(Puppet):
    def step(self, action):
        if action == HANG:
            ctypes.PyDLL(None).sleep(1000)  # in C code, holding the GIL
        if action == DAWDLE:
            time.sleep(0.5)
        return super().step(action)


@pytest.mark.parametrize(
    "hang",
    [
        lambda envs: envs.step(np.array([0, 0, 0, HANG])),
        lambda envs: envs.step([0, 0, 0, HANG]),
        lambda envs: (envs.send([HANG], [3]), envs.recv()),
        lambda envs: envs.reset(options={"do": HANG, "reset_mask": np.arange(4) == 3}),
    ],
)
def test_a_timeout_names_the_env_and_kills_its_worker(hang):
    with VectorEnv([Hangs] * 4, num_workers=2, step_timeout="1 s") as envs:
        envs.reset()
        pid = envs.get_attr("pid")[3]
        with pytest.raises(gpupool.TaskTimeoutError, match=r"Env 3 took longer than step_timeout \(1 s\)") as caught:
            hang(envs)
        assert (caught.value.env_index, caught.value.env_indices, caught.value.timeout) == (3, (2, 3), 1)
        assert "test_vector_recovery.py" in caught.value.stack
        assert not is_running(pid)


def test_the_timeout_is_for_one_step_of_one_env():
    def slow():
        time.sleep(0.5)
        return Hangs()

    with VectorEnv([slow] * 4, num_workers=1, step_timeout=1.5) as envs:
        envs.reset()
        envs.step(np.full(4, DAWDLE))
        envs.call("evaluate", lambda _: time.sleep(0.5))
        time.sleep(2.2)
        assert envs.step(np.zeros(4, int))[0].ravel().tolist() == [2] * 4


def test_a_worker_that_is_stopped_as_soon_as_it_has_answered_is_timed_out():
    class StopsAfterAnswering(Puppet):
        def step(self, action):
            send = Handler.send
            Handler.send = lambda *arguments: (send(*arguments), os.kill(os.getpid(), signal.SIGSTOP))
            return *super().step(action)[:4], {"count": self.count}

    with VectorEnv([StopsAfterAnswering], step_timeout=1) as envs:
        envs.reset()
        envs.step(np.zeros(1, int))
        with pytest.raises(gpupool.TaskTimeoutError):
            envs.step(np.zeros(1, int))


def test_a_hung_env_is_rebuilt():
    with VectorEnv([Hangs] * 2, num_workers=2, step_timeout=1, restart=True) as envs:
        envs.reset()
        with pytest.warns(RuntimeWarning, match="Env 1 took longer"):
            for _ in range(2):  # the replacement is watched too
                _, _, _, truncated, infos = envs.step(np.array([0, HANG]))
                assert truncated.tolist() == infos["restarted"].tolist() == [False, True]
                envs.step(np.zeros(2, int))


@restarts
@pytest.mark.parametrize(("trouble", "error"), [("raise", ConnectionError), ("hang", gpupool.TaskTimeoutError)])
def test_a_rebuilt_env_whose_first_reset_fails_is_rebuilt_again(tmp_path, trouble, error):
    class Flaky(Puppet):
        def reset(self, **keywords):
            for token in tmp_path.iterdir():
                token.unlink()
                if trouble == "hang":
                    time.sleep(1000)
                raise ConnectionError("not yet")
            return super().reset(**keywords)

    with VectorEnv([Flaky] * 2, num_workers=2, restart=True, step_timeout=0.5 if trouble == "hang" else None) as envs:
        envs.reset()
        (tmp_path / "once").touch()
        _, _, _, truncated, infos = envs.step(np.array([DIE, 0]))
        assert truncated.tolist() == infos["restarted"].tolist() == [True, False]
        assert envs.step(np.zeros(2, int))[0].ravel().tolist() == [0, 2]
        for name in "abc":
            (tmp_path / name).touch()
        with pytest.raises(error) as caught:
            envs.step(np.array([DIE, 0]))
        assert caught.value.env_index == 0


@pytest.mark.parametrize("option", [0, -1, "soon", True])
def test_a_bad_timeout(option):
    with pytest.raises(ValueError, match="step_timeout"):
        VectorEnv([Puppet], step_timeout=option)


class WithInfo(Puppet):
    def step(self, action):
        return *super().step(action)[:4], {"count": self.count}


@pytest.mark.parametrize(
    "use",
    [
        lambda envs: envs.step(np.zeros(4, int)),
        lambda envs: (envs.step([0] * 4), envs.get_attr("count"), envs.reset()),
        lambda envs: (envs.send(np.zeros(4, int)), envs.recv(2), envs.recv(2)),
    ],
)
def test_reset_recovers_from_ctrl_c_at_any_moment(use):
    delays, is_armed = random.Random(0), False

    def interrupt(signum, frame):
        if is_armed:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with VectorEnv([WithInfo] * 4, num_workers=2) as envs:
            pids = envs.get_attr("pid")
            envs.reset()
            for _ in range(60):
                with contextlib.suppress(KeyboardInterrupt):
                    is_armed = True
                    signal.setitimer(signal.ITIMER_VIRTUAL, delays.uniform(0.0001, 0.002))  # pytest has the real one
                    while True:
                        use(envs)
                is_armed = False
                try:
                    envs.reset()
                except gym.error.AlreadyPendingCallError:  # it landed in our code, between send() and recv()
                    envs.recv()
                    envs.reset()
                observations, *_, infos = envs.step(np.zeros(4, int))
                assert observations.ravel().tolist() == infos["count"].tolist() == [1] * 4
            assert envs.get_attr("pid") == pids and signal.getsignal(signal.SIGVTALRM) is interrupt
    finally:
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_in_the_middle_of_a_message(monkeypatch, recwarn, presses):
    feed = framing.Decoder.feed

    def interrupted_feed(*arguments):
        monkeypatch.undo()
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return feed(*arguments)

    with VectorEnv([WithInfo] * 2, num_workers=2) as envs:
        envs.reset()
        envs.set_attr("level", 3)
        pids = envs.get_attr("pid")
        monkeypatch.setattr(framing.Decoder, "feed", interrupted_feed)
        with pytest.raises(KeyboardInterrupt):
            envs.step(np.zeros(2, int))
        was_rebuilt = "restarted" in envs.reset()[1]
        assert was_rebuilt == (presses == 2) == (envs.get_attr("pid") != pids)
        assert envs.step(np.zeros(2, int))[4]["count"].tolist() == [1, 1] and envs.get_attr("level") == (3, 3)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("fork", [os.fork, lambda: ctypes.PyDLL(None).fork()], ids=["in Python", "in C"])
@pytest.mark.parametrize("ending", ["return", "exit", "raise"])
def test_a_process_that_an_env_forks_goes_no_further(tmp_path, fork, ending):
    def split():
        """Whether this is the child. The worker goes on only when that has ended."""
        if pid := fork():
            note(tmp_path / "codes", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            return False
        if ending != "return":
            raise SystemExit(3) if ending == "exit" else ValueError("in the child")
        return True

    class Forks(Puppet):
        def __init__(self):
            super().__init__()
            self.evaluate(None)

        def evaluate(self, _):
            note(tmp_path / "pids", os.getpid())
            return split()

        def reset(self, **_):
            return super().reset()[0] + 100 * self.evaluate(None), {}

        def step(self, action):
            if self.evaluate(None):
                return np.float32([100]), 100.0, False, False, {}
            return super().step(action)

        def close(self):
            self.evaluate(None)

    with VectorEnv([Forks] * 2, num_workers=1, autoreset_mode="SameStep") as envs:
        assert envs.reset()[0].ravel().tolist() == [0, 0]
        assert envs.step(np.array([END, 0]))[0].ravel().tolist() == [0, 1]
        assert envs.call("evaluate", None) == (False, False)
    assert len(set(notes(tmp_path / "pids"))) == 1
    assert notes(tmp_path / "codes") == [{"return": "0", "exit": "3", "raise": "1"}[ending]] * 11


@restarts
def test_a_rebuilt_env_loses_no_file(tmp_path):
    class Logs(Puppet):
        def __init__(self, folder):
            super().__init__()
            self.folder = folder
            (folder / "log.txt").write_text(f"made by {self.pid}")

        def step(self, action):
            if action != DIE:
                (self.folder / "step.txt").write_text(f"step {self.count} by {self.pid}")
            return super().step(action)

    pids = []
    with VectorEnv([functools.partial(Logs, tmp_path)], restart=True, autoreset_mode="SameStep") as envs:
        envs.reset()
        for last in DIE, DIE, 0:
            pids += envs.get_attr("pid")
            for action in 0, last:
                envs.step(np.array([action]))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "before-restart-1.log.txt": f"made by {pids[0]}",
        "before-restart-2.log.txt": f"made by {pids[1]}",
        "log.txt": f"made by {pids[2]}",
        "before-restart-1.step.txt": f"step 0 by {pids[0]}",
        "before-restart-2.step.txt": f"step 0 by {pids[1]}",
        "step.txt": f"step 1 by {pids[2]}",
    }


def test_a_wait_takes_a_duration_in_any_spelling():
    with VectorEnv([Puppet] * 2, num_workers=1) as envs:
        for timeout in "1 min", datetime.timedelta(minutes=1), float("inf"):
            envs.reset_async()
            assert len(envs.reset_wait(timeout=timeout)[0]) == 2
        envs.close(timeout="5s")
