"""How MXNet's arrays and blocks cross.

An array goes as NumPy data and a tag. MXNet's own pickles depend on the thread's np-shape mode, and its
multiprocessing reducer drops the offset of a slice.
"""

from __future__ import annotations

import copyreg
import ctypes
import functools
import os
from typing import Any

import mxnet
import numpy

from gpupool import Backend, Transfer

ZERO_COPY = frozenset(map(numpy.dtype, ["float16", "float32", "float64", "uint8", "int32", "int64", "bool"]))
_WORTH_ZERO_COPY = 1 << 18


def reduce(obj: Any, transfer: Transfer) -> Any:
    if isinstance(obj, mxnet.gluon.HybridBlock):
        return _reduce_block(obj)
    if isinstance(obj, mxnet.symbol.Symbol):  # MXNet unpickles the np kind, as in a parameter, as the legacy kind
        return (_np_symbol, (obj.tojson(),)) if isinstance(obj, mxnet.symbol.numpy._Symbol) else NotImplemented
    if obj.stype != "default" or type(obj) not in (mxnet.nd.NDArray, mxnet.np.ndarray):
        return NotImplemented
    with mxnet.util.np_shape(True):
        shape, dtype = obj.shape, numpy.dtype(obj.dtype)
    if shape is None or -1 in shape:
        return NotImplemented
    size = int(numpy.prod(shape, dtype=numpy.int64))

    def fill(memory: memoryview) -> None:
        if size:
            copy_out(obj, numpy.frombuffer(memory, dtype))

    context = obj.ctx
    gpu = Backend.gpu_id(context.device_id) if context.device_type == "gpu" else None
    data = transfer.buffer(size * dtype.itemsize, fill)
    return rebuild, (data, dtype.str, shape, isinstance(obj, mxnet.np.ndarray), gpu)


def copy_out(array: Any, target: numpy.ndarray[Any, Any]) -> None:
    """Copy into contiguous memory of the same size and type. `asnumpy` would allocate its own."""
    address, size = ctypes.c_void_p(target.ctypes.data), ctypes.c_size_t(target.size)
    mxnet.base.check_call(mxnet.base._LIB.MXNDArraySyncCopyToCPU(array.handle, address, size))


def _reduce_block(block: Any) -> Any:
    """A hybridized block that has been called holds C handles. It rebuilds them on its next call."""
    if getattr(block, "_cached_op", None) is None or isinstance(block, mxnet.gluon.SymbolBlock):
        return NotImplemented
    state: dict[str, Any] = {**vars(block), "_cached_op": None, "_cached_graph": (), "_cached_op_args": []}
    return copyreg.__newobj__, (type(block),), state  # type: ignore[attr-defined]


def _np_symbol(graph: str) -> Any:
    return mxnet.symbol.load_json(graph).as_np_ndarray()


@functools.cache
def _wait_before_forks() -> None:
    # Dropping an array over our memory while an operation on it is pending deadlocks a later fork.
    os.register_at_fork(before=mxnet.nd.waitall)


def rebuild(data: Any, dtype: str, shape: tuple[int, ...], is_np: bool, gpu: str | None) -> Any:
    host = numpy.ndarray(shape, dtype, data)
    index = Backend.gpu_index(gpu) if gpu is not None and mxnet.context.num_gpus() else None
    # Never turned off, which MXNet refuses in np mode. A shape with no zero in it means the same either way.
    with mxnet.util.np_shape(True):
        if index is None and host.dtype in ZERO_COPY and host.nbytes >= _WORTH_ZERO_COPY:
            _wait_before_forks()
            array = mxnet.nd.from_numpy(host)
        else:
            array = mxnet.nd.empty(shape, mxnet.cpu() if index is None else mxnet.gpu(index), host.dtype)
            if host.size:
                source = host.ctypes.data_as(ctypes.c_void_p)
                mxnet.base.check_call(
                    mxnet.base._LIB.MXNDArraySyncCopyFromCPU(array.handle, source, ctypes.c_size_t(host.size))
                )
        return array.as_np_ndarray() if is_np else array
