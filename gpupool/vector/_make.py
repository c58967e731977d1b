"""`make_vec`: a `VectorEnv` from a registered id."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, _find_spec

from gpupool._options import whole_number
from gpupool.vector._env import VectorEnv

_Env = gymnasium.Env[Any, Any]


def _make(spec: EnvSpec, wrappers: Sequence[Callable[[_Env], _Env]], env_kwargs: Mapping[str, Any]) -> _Env:
    env = gymnasium.make(spec, **env_kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    *,
    wrappers: Iterable[Callable[[_Env], _Env]] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> VectorEnv:
    """Run `num_envs` of ``gymnasium.make(id, **env_kwargs)``, each inside `wrappers`, the first innermost.

    The other keywords are those of `VectorEnv`.
    """
    if not isinstance(id, (str, EnvSpec)):
        raise TypeError(f"id must be a name such as 'CartPole-v1', not {id!r}. Give functions to VectorEnv instead.")
    count = whole_number("num_envs", num_envs)
    layers = [wrappers] if callable(wrappers) else list(wrappers or ())
    if not all(map(callable, layers)):
        raise TypeError(f"wrappers={wrappers!r} is not accepted: give classes or functions that take an env")
    spec = _find_spec(id) if isinstance(id, str) else id  # unlike gymnasium.spec, it takes "module:Name" too
    try:
        envs = VectorEnv([functools.partial(_make, spec, layers, dict(env_kwargs or {}))] * count, **options)
    except TypeError as error:
        if str(error).startswith("Unknown option"):
            raise TypeError(f"{error} Arguments for the env go in env_kwargs=.") from None
        raise
    envs.spec = dataclasses.replace(spec, kwargs={**spec.kwargs, **(env_kwargs or {})})
    return envs
