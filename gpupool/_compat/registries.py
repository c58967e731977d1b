"""Patches for libraries' registries.

JAX's pytrees and OmegaConf's resolvers refuse an entry twice. gpupool copies the script's entries to a worker. An
initializer or a library may then make the same entry, as it has to under spawn, and that must not fail. Only the
entries that were copied may be repeated.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any


class _PytreeRegistry:
    """Stands in for one of JAX's registries, which are written in C++ and so cannot be patched."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry
        self.copied: set[type] = set()

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._registry, name)
        if not name.startswith("register"):
            return method
        return lambda cls, *arguments: None if cls in self.copied else method(cls, *arguments)


def allow_pytree_again(tree_util: Any, cls: type) -> None:
    """A later registration of `cls` does nothing. `tree_util` is ``jax._src.tree_util``."""
    with contextlib.suppress(AttributeError):  # an older JAX has no such list
        found = tree_util._all_registries
        tree_util._all_registries = [r if isinstance(r, _PytreeRegistry) else _PytreeRegistry(r) for r in found]
        for registry in tree_util._all_registries:
            registry.copied.add(cls)


_copied_resolvers: set[str] = set()
_is_omegaconf_patched = False


def _replacing_copies(register: Callable[..., object], table: Callable[[], dict[str, Any]]) -> Any:
    @functools.wraps(register)
    def wrapper(name: str, *args: Any, **kwargs: Any) -> object:
        if name in _copied_resolvers:
            _copied_resolvers.remove(name)
            table().pop(name, None)
        return register(name, *args, **kwargs)

    return staticmethod(wrapper)


def allow_resolver_again(omega_conf: type, table: Callable[[], dict[str, Any]], name: str) -> None:
    """The next resolver of this name replaces the one in the `table`."""
    global _is_omegaconf_patched
    _copied_resolvers.add(name)
    if not _is_omegaconf_patched:
        _is_omegaconf_patched = True
        for method in "register_new_resolver", "legacy_register_resolver", "register_resolver":
            if hasattr(omega_conf, method):
                setattr(omega_conf, method, _replacing_copies(getattr(omega_conf, method), table))


def register_unpickled_models() -> None:
    """transformers notes a model's class only in `__init__`. Without that, it silently gives no hidden states."""
    modeling_utils = sys.modules["transformers.modeling_utils"]
    registry, base = getattr(modeling_utils, "_CAN_RECORD_REGISTRY", None), modeling_utils.PreTrainedModel
    if registry is None or "__setstate__" in vars(base):
        return

    def set_state(model: Any, state: object) -> None:
        super(base, model).__setstate__(state)
        dict.__setitem__(registry, str(type(model)), model._can_record_outputs)

    base.__setstate__ = set_state
