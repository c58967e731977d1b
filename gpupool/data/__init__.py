"""Data loading: `gpupool.data.torch.DataLoader`, `gpupool.data.gluon.DataLoader` and `SharedList`.

Importing this package imports no framework.
"""

import importlib as _importlib
import typing as _typing

from gpupool.data._shared_list import SharedList

__all__ = ["SharedList"]

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name in ("gluon", "torch"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
