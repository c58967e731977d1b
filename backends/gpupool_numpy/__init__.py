"""gpupool's backend for NumPy: it seeds the global generator, and moves arrays with one copy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from gpupool import Backend, Transfer
from gpupool_numpy import batches, compiled

SMALL = 4096


def _rebuild(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any, writable: bool) -> Any:
    import numpy

    array = numpy.ndarray(shape, dtype, buffer, order=order)
    if not writable:
        array.flags.writeable = False
    return array


def _view_as(array: Any, cls: type) -> Any:
    return array.view(cls)


def _set_attributes(array: Any, attributes: dict[str, Any]) -> None:
    vars(array).update(attributes)


def _global_generator() -> Any:
    import numpy.random

    return numpy.random.mtrand._rand


def _rebuild_masked(cls: Any, data: Any, mask: Any, fill_value: Any, hard_mask: bool) -> Any:
    import numpy

    return numpy.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard_mask).view(cls)


class NumpyBackend(Backend):
    name = "numpy"

    def supports_gpu(self) -> bool:
        return False

    def preload(self, threads: int | None) -> Sequence[str]:
        return ("numpy.random",)  # which NumPy loads lazily, and every worker seeds

    def capture_settings(self) -> tuple[Any, dict[str, Any]]:
        import numpy

        # A handler or a formatter is a function, which may not pickle, and nothing here may fail a start.
        errors = {kind: action for kind, action in numpy.geterr().items() if action not in ("call", "log")}
        printing = {k: v for k, v in numpy.get_printoptions().items() if k not in ("formatter", "override_repr")}
        return errors, printing

    def apply_settings(self, settings: tuple[Any, dict[str, Any]]) -> None:
        import numpy

        if settings != self.capture_settings():
            numpy.seterr(**settings[0])
            numpy.set_printoptions(**settings[1])

    def seed(self, seed: int) -> None:
        import numpy.random

        numpy.random.seed([seed & 0xFFFFFFFF, seed >> 32])

    def is_array(self, cls: type) -> bool:
        numpy = sys.modules["numpy"]  # other subclasses, such as masked arrays, are more than their bytes
        return cls in (numpy.ndarray, numpy.memmap) or issubclass(cls, (numpy.number, numpy.bool_))

    def to_host(self, array: Any) -> tuple[str, tuple[int, ...], memoryview | bytes] | None:
        return batches.to_host(array)

    def from_host(
        self, dtype: str, shape: tuple[int, ...], fill: Callable[[memoryview], object], gpu: int | None
    ) -> Any:
        array = batches.from_host(dtype, shape, fill)
        return array if shape else array[()]

    def reduces(self, cls: type) -> bool:
        array = getattr(sys.modules["numpy"], "ndarray", None)
        return (
            (array is not None and issubclass(cls, array))
            or cls.__name__ == "RandomState"
            or compiled.is_dispatcher(cls)
        )

    def reduce(self, obj: Any, transfer: Transfer) -> Any:
        import numpy

        if not issubclass(type(obj), numpy.ndarray):
            if compiled.is_dispatcher(type(obj)):
                return compiled.reduce(obj)
            # `from numpy.random import rand` must not copy the global generator.
            return (_global_generator, ()) if obj is _global_generator() else NotImplemented
        cls = type(obj)
        if obj.dtype.hasobject or obj.dtype.kind not in "biufcmMSUV" or not obj.nbytes:
            return NotImplemented
        if transfer.inherited and obj.base is not None and cls in (numpy.ndarray, numpy.memmap):
            from gpupool_numpy import views

            if same_memory := views.reduce(obj, transfer):
                return same_memory
        if cls is numpy.ndarray:
            if transfer.inherited:
                from gpupool_numpy import aliases

                if view := aliases.reduce(obj, transfer):
                    return view
            return self._reduce_plain(obj, transfer)
        if cls is numpy.ma.MaskedArray:
            return _rebuild_masked, (cls, obj.data, obj._mask, obj._fill_value, obj.hardmask)
        if cls is numpy.memmap and transfer.kind == "snapshot":  # its own pickle would give each worker a copy
            return _view_as, (obj.view(numpy.ndarray), cls)
        hooks = "__reduce__", "__reduce_ex__", "__setstate__"
        if cls is numpy.memmap or any(getattr(cls, h) is not getattr(numpy.ndarray, h) for h in hooks):
            return NotImplemented
        return (
            _view_as,
            (obj.view(numpy.ndarray), cls),
            getattr(obj, "__dict__", None) or None,
            None,
            None,
            _set_attributes,
        )

    def flat_form(self, cls: type) -> Any:
        from gpupool_numpy import flat

        return flat.form(cls)

    @staticmethod
    def _reduce_plain(array: Any, transfer: Transfer) -> Any:
        # NumPy's own reduction copies a strided view twice, and delivers a read-only array as read-only.
        import numpy

        order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"

        def fill(memory: memoryview) -> None:
            if array.flags.forc:
                transfer.copy_bytes(memory, array.ravel(order).view("u1").data)
            else:
                numpy.copyto(numpy.ndarray(array.shape, array.dtype, memory, order=order), array)

        buffer = bytearray(array.tobytes(order)) if array.nbytes < SMALL else transfer.buffer(array.nbytes, fill)
        dtype = array.dtype.str if array.dtype.isbuiltin == 1 and array.dtype.char not in "qQ" else array.dtype
        return _rebuild, (buffer, dtype, array.shape, order, transfer.kind != "snapshot")
