"""Putting a service's model on its device, and in inference mode.

`jax.tree.map` and Equinox's `inference_mode` would sort each dict, which changes a model that iterates over one.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
import warnings
from typing import Any

import jax


def prepare(func: Any, device: Any) -> Any:
    """A model is a pytree, such as an Equinox module, and may be behind methods, partials and `filter_jit`."""
    func = jax.tree.map(functools.partial(_prepare_leaf, device=device), func, is_leaf=_is_opened_by_hand)
    for node in _nodes(func):
        if _is_training(node):
            object.__setattr__(node, "inference", True)  # it is frozen, but this copy is ours
        elif _is_module(node, "flax.nnx"):
            node.eval()
    return func


def _is_module(node: object, library: str) -> bool:
    return isinstance(node, getattr(sys.modules.get(library), "Module", ()))


def _is_training(node: object) -> bool:
    return _is_module(node, "equinox") and getattr(node, "inference", None) is False


def _is_filter_jit(node: object) -> bool:
    return type(node).__name__ == "_JitWrapper" and _is_module(node, "equinox")


def _unboxed(func: Any) -> Any:
    """JAX's `Partial` puts a partial in a box, so that their arguments are not merged."""
    return func.fun if type(func).__name__ == "_HashableCallableShim" else func


def _behind(node: Any) -> list[Any]:
    """What a partial, a method or a transformed function has, which is not among its children as a pytree."""
    if isinstance(node, functools.partial):
        return [_unboxed(node.func), node.args, node.keywords]
    if inspect.ismethod(node):
        return [node.__self__]
    if type(node).__name__ == "PjitFunction":  # it has no `__wrapped__` once it has been pickled
        return [node.__getstate__().get("fun")]
    return [node.__wrapped__] if inspect.isroutine(node) and hasattr(node, "__wrapped__") else []


def _has_training(tree: Any) -> bool:
    return any(_is_training(node) or any(map(_has_training, _behind(node))) for node in _nodes(tree))


def _is_opened_by_hand(node: object) -> bool:
    return isinstance(node, (dict, jax.tree_util.Partial)) or _is_filter_jit(node)


def _nodes(tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(node: object) -> bool:
        found.append(node)
        return isinstance(node, dict)

    for leaf in jax.tree.leaves(tree, note):
        found += _nodes(list(leaf.values())) if isinstance(leaf, dict) else ()
    return found


def _prepare_part(part: Any, device: Any) -> Any:
    """Plain data is left as it is."""
    return prepare(part, device) if any(callable(n) or _is_module(n, "equinox") for n in _nodes(part)) else part


def _prepare_leaf(leaf: Any, device: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jax.device_put(leaf, device)
    if isinstance(leaf, dict):
        leaf = copy.copy(leaf)
        for key, value in list(dict.items(leaf)):
            dict.__setitem__(leaf, key, prepare(value, device))
    elif type(leaf) is functools.partial:
        func, *args = (_prepare_part(part, device) for part in (leaf.func, *leaf.args))
        return functools.partial(func, *args, **{name: _prepare_part(v, device) for name, v in leaf.keywords.items()})
    elif type(leaf) is jax.tree_util.Partial:  # as a pytree, it hides its function
        func = _prepare_part(_unboxed(leaf.func), device)
        return jax.tree_util.Partial(func, *prepare(leaf.args, device), **prepare(leaf.keywords, device))
    elif type(leaf) is types.MethodType:
        return types.MethodType(leaf.__func__, _prepare_part(leaf.__self__, device))
    elif _is_filter_jit(leaf) and not inspect.isfunction(leaf.__wrapped__):  # it hides the model's flags
        return sys.modules["equinox"].filter_jit(prepare(leaf.__wrapped__, device))
    elif inspect.isroutine(leaf) and _has_training(leaf):
        warnings.warn(
            "gpupool: func wraps an Equinox model that is in training mode, and JAX's own transformations hide it. "
            "Wrap equinox.nn.inference_mode(model), or use filter_jit and filter_vmap.",
            RuntimeWarning,
            stacklevel=1,
        )
    return leaf
