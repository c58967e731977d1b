"""Undoing the loss of what gpupool imported on first use, if that was inside ``mock.patch.dict(sys.modules)``.

The patch drops those modules as it ends, and second copies would not match the classes and state already in use.
`import gpupool` loads this module, so it imports nothing slow.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OUR_PACKAGES = "gpupool", *(f"gpupool_{name}" for name in ("cupy", "jax", "mxnet", "numpy", "torch"))
_DEPENDENCIES = sys.stdlib_module_names | {"cloudpickle", "tblib"}
_imported: dict[str, tuple[ModuleType, str]] = {}
"""Each module, and the one of ours that imported it."""


def _was_dropped(name: str) -> bool:
    """Together with ours. Whoever removes only a standard module wants a new copy of it."""
    return name in _imported and _imported[name][1] not in sys.modules


def restore(name: str) -> bool:
    """If this module was dropped, put it back with all the others that were, and return True."""
    if not _was_dropped(name):
        return False
    for dropped in list(filter(_was_dropped, list(_imported))):
        sys.modules.setdefault(dropped, _imported[dropped][0])
    return True


class _Restorer:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        del sys.modules[name]
        restore(name)
        sys.modules[name] = self._module


class _Recorder:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        own, count = self._spec.name, len(sys.modules)
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _imported[own] = module, own
        for name in list(sys.modules)[count:]:
            if name.partition(".")[0] in _DEPENDENCIES and (dependency := sys.modules.get(name)):
                _imported.setdefault(name, (dependency, own))


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] in OUR_PACKAGES
        if target or not (is_ours or name in _imported):  # a reload has a target
            return None
        if getattr(sys.modules.get(__name__), "_finder", None) is not self:  # all of gpupool starts afresh
            return None
        if _was_dropped(name):
            return ModuleSpec(name, _Restorer(_imported[name][0]))  # type: ignore[arg-type]
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if is_ours else ():
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
                spec.loader = spec.loader and _Recorder(spec)  # type: ignore[assignment]
                return spec
        return None


_finder = _Finder()
sys.meta_path.insert(0, _finder)
