"""What is in a module's object, taken out in the sender so that the receiver can put it into its own copy."""

from __future__ import annotations

import collections
import contextlib
import copy
import copyreg
import types
from typing import Any, NamedTuple

from gpupool._serialize import reducers, slots

CONTAINER, INSTANCE, CLOSURE, WHOLE = "container", "instance", "closure", "whole"

# Items are read and written through these bases: a subclass's own methods may count, validate or refuse.
_BASES = collections.OrderedDict, dict, list, set, collections.deque, bytearray


class Contents(NamedTuple):
    kind: str
    items: Any
    """For WHOLE, the object itself, which cannot be taken apart."""
    state: Any = None


def _base_of(cls: type) -> Any:
    return next((base for base in _BASES if issubclass(cls, base)), None)


def has_hooks(cls: type) -> bool:
    """Whether a class has a say in how its instances are pickled."""
    hooks = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
    return cls is not types.SimpleNamespace and any(
        getattr(cls, h, None) is not getattr(object, h, None) for h in hooks
    )


def _attributes(obj: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    own = object.__getattribute__(obj, "__dict__") if type(obj).__dictoffset__ else {}
    return {} if own is obj else dict(own), slots.values_of(obj)


def _set_attributes(obj: Any, attributes: dict[str, Any], in_slots: dict[str, Any], *, exactly: bool) -> None:
    if type(obj).__dictoffset__ and (own := object.__getattribute__(obj, "__dict__")) is not obj:
        if exactly:
            own.clear()
        own.update(attributes)
    for name, slot in slots.of(type(obj)).items():
        if name in in_slots:
            slot.__set__(obj, in_slots[name])
        elif exactly:
            with contextlib.suppress(AttributeError):
                slot.__delete__(obj)


def of(obj: Any) -> Contents:
    """A shallow copy of what is in `obj`."""
    cls = type(obj)
    if cls is types.FunctionType:
        return Contents(CLOSURE, [cell.cell_contents for cell in obj.__closure__], dict(vars(obj)))
    if base := _base_of(cls):
        if cls in _BASES:
            items = obj.copy()
        elif base is collections.deque:
            items = base(base.__iter__(obj), obj.maxlen)
        else:
            items = base(base.items(obj) if issubclass(base, dict) else base.__iter__(obj))
        return Contents(CONTAINER, items, _attributes(obj))
    if hasattr(cls, "__array__") or reducers.has_reducer(cls):
        return Contents(WHOLE, obj)
    try:
        reduction = obj.__reduce_ex__(5)
    except Exception:  # multiprocessing's own objects refuse unless the packer asks
        return Contents(WHOLE, obj)
    if isinstance(reduction, str) or reduction[:2] not in ((copyreg.__newobj__, (cls,)), (cls, ())):  # type: ignore[attr-defined]
        return Contents(WHOLE, obj)
    state = reduction[2] if len(reduction) > 2 else None
    if not has_hooks(cls):
        return Contents(INSTANCE, None, _attributes(obj))
    return Contents(INSTANCE, None, state.copy() if type(state) is dict else state)


def saved(obj: Any) -> Contents:
    """Like `of`, but later calls of `assign` leave the result as it is."""
    return Contents(WHOLE, copy.deepcopy(obj)) if _is_writable_array(obj) else of(obj)


def blank(cls: Any) -> Any:
    """An empty instance for `assign` to fill."""
    return (_base_of(cls) or (object if reducers.new_leaks(cls) else cls)).__new__(cls)


def _is_writable_array(obj: Any) -> bool:
    if not (hasattr(type(obj), "__array__") and hasattr(obj, "shape") and hasattr(obj, "dtype")):
        return False
    if hasattr(obj, "detach"):
        return bool(obj.is_leaf)
    return bool(getattr(getattr(obj, "flags", None), "writeable", False)) and not hasattr(obj, "__dict__")


def _layout(array: Any) -> list[object]:
    return [type(array), *(getattr(array, name, None) for name in ("shape", "dtype", "device", "requires_grad"))]


def assign(obj: Any, contents: Contents) -> bool:
    """Make `obj` hold these contents. Return False if that cannot be done in place."""
    kind, items, state = contents
    cls = type(obj)
    if kind == WHOLE:
        if not (_is_writable_array(obj) and _layout(obj) == _layout(items)):
            return obj is items
        try:
            (obj.detach() if hasattr(obj, "detach") else obj)[...] = items
        except (RuntimeError, TypeError, ValueError):  # a sparse or an expanded tensor, for example
            return False
    elif kind == CLOSURE:
        for cell, value in zip(obj.__closure__, items, strict=True):
            cell.cell_contents = value
        vars(obj).update(state)
    elif kind == CONTAINER:
        base = _base_of(cls)
        base.clear(obj)
        if base is collections.OrderedDict:  # its `update` would call a subclass's __setitem__
            for key, value in items.items():
                base.__setitem__(obj, key, value)
        elif base is collections.deque:
            base.__init__(obj, items, items.maxlen)
        else:
            base.__init__(obj, items)
        _set_attributes(obj, *state, exactly=True)
    elif not has_hooks(cls):
        _set_attributes(obj, *state, exactly=True)
    elif state is not None and hasattr(cls, "__setstate__"):
        obj.__setstate__(state)
    elif state is not None:  # what its __getstate__ left out stays as the receiver has it
        attributes, in_slots = state if type(state) is tuple else (state, None)
        _set_attributes(obj, attributes or {}, in_slots or {}, exactly=False)
    return True
