"""The names under which a module keeps its objects, where a worker's import of it gives them the same names."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from gpupool._serialize import bytecode, modules, script


def is_bound_by_import(module: str, name: str) -> bool:
    """Whether a module's top level binds `name`, and neither its functions nor the script are seen to rebind it."""
    holder, _, last = f"{module}.{name}".rpartition(".")
    spellings = {holder.rpartition(".")[2]}
    main = script.namespace(script.MAIN)
    spellings.update(alias for alias, value in list(main.items()) if value is sys.modules.get(module))
    if any(bytecode.sets_attribute(code, spellings, last) for code in script.code()):
        return False
    try:
        code = sys.modules[module].__spec__.loader.get_code(module)  # type: ignore[union-attr]
    except Exception:  # an extension, or a file that has gone
        return True
    return code is None or bytecode.binds_once(code, name.partition(".")[0])


def _names_of(obj: Any) -> Iterator[tuple[str, str]]:
    module = getattr(obj, "__module__", None)
    if isinstance(module, str) and script.importable(module):
        held = list(modules.namespace_of(sys.modules[module]).items())
        yield from ((module, name) for name, value in held if value is obj)


def name_of_class(cls: type) -> tuple[str, str] | None:
    """Where a module keeps a class that it made under another name, as a factory or `namedtuple` does."""
    return next((place for place in _names_of(cls) if is_bound_by_import(*place)), None)


@functools.cache
def _is_librarys(module: str, name: str) -> bool:
    return not modules.is_users(sys.modules[module]) and is_bound_by_import(module, name)


def reduce_library_function(function: object) -> Any:
    """For an installed module's lambda or wrapped function: a reduction to the receiver's own, or else None.

    A copy would be a new function each time, and JAX would compile a model that holds it again, and keep the result.
    """
    place = next((place for place in _names_of(function) if _is_librarys(*place)), None)
    return place and (getattr, (sys.modules[place[0]], place[1]))
