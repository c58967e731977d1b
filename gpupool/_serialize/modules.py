"""Which modules are the user's own, as against Python's, gpupool's and those of installed packages."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from gpupool._late_imports import OUR_PACKAGES

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_SITE_FOLDERS = "site-packages", "dist-packages"


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The files and folders that an installer put directly in `folder`, as ``pip install --target`` does."""
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with contextlib.suppress(OSError), open(record, encoding="utf-8", errors="replace") as lines:
            names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return frozenset(names)


def _absolute(path: str) -> str:
    if path.startswith(os.sep):
        return os.path.normpath(path)
    try:
        return os.path.abspath(path)
    except FileNotFoundError:  # the working directory has been deleted
        return path or os.curdir


@functools.cache
def _is_installed_file(path: str) -> bool:
    path = _absolute(path)
    parent = os.path.dirname(path)  # whose answer is kept, and serves for torch's thousand files
    if path.startswith(_STANDARD_LIBRARY) or (parent != path and parent and _is_installed_file(parent)):
        return True
    for folder in (_absolute(entry) for entry in list(sys.path) if isinstance(entry, str)):
        if path.startswith(folder + os.sep):
            top = path[len(folder) + 1 :].partition(os.sep)[0]
            if os.path.basename(folder) in _SITE_FOLDERS or top in _installed_in(folder):
                return True
    return False


def is_installed(path: object) -> bool:
    """Whether a module's file belongs to Python or to an installed package. An editable install is the user's."""
    return not isinstance(path, str) or _is_installed_file(path)


@functools.cache
def is_ours(name: str) -> bool:
    """Whether a module is part of gpupool or of its backends, which may be installed as editable."""
    return name.partition(".")[0] in OUR_PACKAGES


def namespace_of(module: object) -> dict[str, object]:
    """A module's globals. Unlike `vars`, it does not make a lazy module load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def is_users(module: object) -> bool:
    """Whether `module` is one of the user's own, other than the script."""
    space = namespace_of(module)
    name = str(space.get("__name__"))
    return not (is_installed(space.get("__file__")) or name in ("__main__", "__mp_main__") or is_ours(name))


_users: tuple[list[int], list[str]] = [], []


def users() -> dict[str, object]:
    """The user's imported modules, in the order of `sys.modules`. The answer is kept, as the search is slow."""
    global _users
    imported = sys.modules.copy()
    known, addresses = _users, list(map(id, imported.values()))
    if addresses != known[0]:
        known = _users = addresses, [name for name, module in imported.items() if is_users(module)]
    return {name: imported[name] for name in known[1] if name in imported}


def first_spec(finders: Sequence[Any], name: str, path: Any, target: Any = None) -> ModuleSpec | None:
    specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def _find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    with contextlib.suppress(KeyError):  # a namespace package, whose parent is not in sys.modules
        return first_spec(sys.meta_path, name, path)
    return None


def _is_loaded_from(name: str, spec: ModuleSpec) -> bool:
    file = namespace_of(sys.modules.get(name)).get("__file__")
    return isinstance(file, str) and os.path.realpath(file) == os.path.realpath(spec.origin or "")


def is_found_again(name: str) -> bool:
    """Whether a fresh process with our path would find this imported module, and not another of its name.

    pytest's importlib mode, for one, loads ``test/test_x.py`` as ``test.test_x``, and ``test`` is Python's own.
    """
    file = namespace_of(sys.modules[name]).get("__file__")
    if is_installed(file) or not (str(file).endswith(".py") and os.path.exists(str(file))):
        return _find(name.partition(".")[0], None) is not None  # a package may make or rename its submodules
    path: Sequence[str] | None = None
    for step in itertools.accumulate(name.split("."), "{}.{}".format):
        if (spec := _find(step, path)) is None:
            return False
        is_same = _is_loaded_from(step, spec)
        # A package may extend its own path as it is imported.
        path = getattr(sys.modules[step], "__path__", []) if is_same else list(spec.submodule_search_locations or ())
    return is_same
