"""Putting a service's model on its device, and in inference mode."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
import warnings
from typing import Any

import jax


def prepare(func: Any, device: Any) -> Any:
    """A model is a pytree, such as an Equinox module, and may be behind methods, partials and `filter_jit`."""
    func = jax.tree.map(functools.partial(_prepare_leaf, device=device), func, is_leaf=_is_filter_jit)
    return jax.tree.map(_for_inference, func, is_leaf=lambda node: _is_module(node, "equinox", "flax.nnx"))


def _is_module(node: object, *libraries: str) -> bool:
    return any(isinstance(node, getattr(sys.modules.get(library), "Module", ())) for library in libraries)


def _is_filter_jit(node: object) -> bool:
    return type(node).__name__ == "_JitWrapper" and _is_module(node, "equinox")


def _prepare_leaf(leaf: Any, device: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jax.device_put(leaf, device)
    if type(leaf) is functools.partial:
        func, args, keywords = prepare((leaf.func, leaf.args, leaf.keywords), device)
        return functools.partial(func, *args, **keywords)
    if type(leaf) is types.MethodType:
        return types.MethodType(leaf.__func__, prepare(leaf.__self__, device))
    if _is_filter_jit(leaf):  # it keeps a model's flags where `inference_mode` does not look
        wrapped = leaf.__wrapped__
        return leaf if inspect.isfunction(wrapped) else sys.modules["equinox"].filter_jit(prepare(wrapped, device))
    if inspect.isroutine(leaf):
        _warn_if_training(inspect.unwrap(leaf))
    return leaf


def _for_inference(node: Any) -> Any:
    if _is_module(node, "equinox"):
        return sys.modules["equinox"].nn.inference_mode(node)
    if _is_module(node, "flax.nnx"):
        node.eval()
    return node


def _warn_if_training(model: Any) -> None:
    if not _is_module(model, "equinox"):
        return
    if any(map(operator.is_not, jax.tree.leaves(model), jax.tree.leaves(_for_inference(model)))):
        warnings.warn(
            "gpupool: func wraps an Equinox model that is in training mode, and JAX's own transformations hide it. "
            "Wrap equinox.nn.inference_mode(model), or use filter_jit and filter_vmap.",
            RuntimeWarning,
            stacklevel=1,
        )
