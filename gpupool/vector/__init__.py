"""Vectorized Gymnasium environments: several envs in each worker, and a GPU for each worker."""

from gpupool._options import is_installed as _is_installed

if not _is_installed("gymnasium"):
    raise ModuleNotFoundError(
        "gpupool.vector needs Gymnasium (the gpupool[rl] extra): pip install gymnasium", name="gymnasium"
    )

from gpupool.vector._env import VectorEnv
from gpupool.vector._make import make_vec

__all__ = ["VectorEnv", "make_vec"]
