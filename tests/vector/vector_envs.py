"""Envs for the vector tests. Workers import this, so it does not import pytest."""

import copy
import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from helpers import wait_until


class Word(gym.Space):
    """A space that Gymnasium knows nothing about."""

    def sample(self, mask=None, probability=None):
        return frozenset(self.np_random.integers(0, 9, 3).tolist())

    def contains(self, x):
        return isinstance(x, frozenset)

    def __eq__(self, other):
        return isinstance(other, Word)


SPACES = {
    "box": spaces.Box(-1, 1, (2, 3)),
    "scalar_box": spaces.Box(-1, 1, (), np.float64),
    "image": spaces.Box(0, 255, (9, 7, 3), np.uint8),
    "discrete": spaces.Discrete(5, start=-2),
    "multi_discrete": spaces.MultiDiscrete([[3, 4], [5, 6]], dtype=np.int32),
    "multi_binary": spaces.MultiBinary(5),
    "text": spaces.Text(6, charset="abcdef"),  # the default is a set, whose order can differ by process
    "sequence": spaces.Sequence(spaces.Box(0, 1, (2,))),
    "stacked_sequence": spaces.Sequence(spaces.Discrete(3), stack=True),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    "one_of": spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    "custom": Word(),
    "tuple": spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    "dict": spaces.Dict(b=spaces.Box(0, 1, (2,)), a=spaces.Discrete(4)),
    "mixed": spaces.Dict(
        name=spaces.Text(4, charset="wxyz"),
        parts=spaces.Tuple([spaces.MultiBinary(2), spaces.Sequence(spaces.Discrete(2)), spaces.Box(0, 1, (3,))]),
    ),
}


def describe(value):
    """Text that differs if any value or type does."""
    if isinstance(value, dict):
        return repr({key: describe(part) for key, part in value.items()})
    if isinstance(value, frozenset):
        return repr(sorted(value))
    if isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.dtype == object):
        return f"{type(value).__name__}({', '.join(map(describe, value))})"
    if isinstance(value, np.ndarray):
        return f"array({value.dtype}, {value.shape}, {value.tolist()})"
    return f"{type(value).__name__}({value!r})"


class Random(gym.Env):
    """All that it returns depends on its seed, and on the values and types of the actions it has had."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012

    def __init__(self, observations="box", actions="discrete", infos="varied", render_mode=None):
        self.observation_space, self.action_space = map(copy.deepcopy, (SPACES[observations], SPACES[actions]))
        self.infos, self.render_mode, self.level = infos, render_mode, 0

    def _info(self):
        draw = self.np_random.integers(0, 1000)
        if self.infos == "uniform":
            return {"lives": int(draw), "x": float(draw), "alive": bool(draw % 2), "f": np.float32(draw)}
        choices = [{"n": int(draw)}, {"n": draw / 7}, {"v": np.full(2, draw), "deep": {"s": str(draw)}}, {}, {}]
        return choices[draw % 5] if self.infos == "varied" else {}

    def _observe(self, salt=""):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)) + sum(salt.encode()))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(describe(options)), self._info()

    def step(self, action):
        ends = self.np_random.random(2) < 0.15
        return self._observe(describe(action)), self.np_random.normal(), bool(ends[0]), bool(ends[1]), self._info()

    def render(self):
        return np.full((4, 6, 3), self.np_random.integers(255), np.uint8)

    def add(self, a, b=0):
        return self.level + a + b


class Boom(Exception):
    pass


RAISE, DIE, BLOCK, END = 1, 2, 3, 4


class Puppet(gym.Env):
    """Counts its steps, and does what its action says. BLOCK waits until the file `gate` exists."""

    observation_space = spaces.Box(0, 1e6, (1,))
    action_space = spaces.Discrete(5)

    def __init__(self, gate=None):
        self.gate, self.level, self.pid = gate, 0, os.getpid()

    def reset(self, *, seed=None, options=None):
        self.count = 0
        if options:
            self.step(options["do"])
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if action == RAISE:
            raise Boom("on purpose", 7)
        if action == DIE:
            os.kill(os.getpid(), signal.SIGKILL)
        if action == BLOCK:
            wait_until(lambda: os.path.exists(self.gate), 100)
        self.count += 1
        return np.full(1, self.count, np.float32), 1.0, action == END, False, {}

    def evaluate(self, function):
        return function(self)
