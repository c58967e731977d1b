"""A script that prints EGL's number for the GPU whose UUID it is given, or nothing.

It runs in a throwaway process that sees only that GPU, because asking EGL can start the CUDA driver.
"""

from __future__ import annotations

import ctypes
import sys
import uuid
from ctypes import POINTER, byref, c_int, c_ssize_t, c_uint, c_void_p
from typing import Any

_DEVICE_UUID = 0x335C  # of EGL_EXT_device_persistent_id
_CUDA_DEVICE = 0x323A  # of EGL_NV_device_cuda
_MOST_DEVICES = 256


def find(wanted: str) -> int | None:
    try:
        locate = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    except OSError:
        return None
    locate.restype = c_void_p

    def extension(name: bytes, *parameters: Any) -> Any:
        address = locate(name)
        return ctypes.CFUNCTYPE(c_uint, *parameters)(address) if address else lambda *_: 0

    list_devices = extension(b"eglQueryDevicesEXT", c_int, POINTER(c_void_p), POINTER(c_int))
    get_bytes = extension(b"eglQueryDeviceBinaryEXT", c_void_p, c_int, c_int, c_void_p, POINTER(c_int))
    get_number = extension(b"eglQueryDeviceAttribEXT", c_void_p, c_int, POINTER(c_ssize_t))

    handles, count = (c_void_p * _MOST_DEVICES)(), c_int()
    devices = handles[: count.value] if list_devices(_MOST_DEVICES, handles, byref(count)) else []
    for number, device in enumerate(devices):
        raw = ctypes.create_string_buffer(16)
        if get_bytes(device, _DEVICE_UUID, 16, raw, byref(c_int())) and wanted.endswith(str(uuid.UUID(bytes=raw.raw))):
            return number
    for number, device in enumerate(devices):  # an older driver gives only CUDA's number
        ordinal = c_ssize_t(-1)
        if get_number(device, _CUDA_DEVICE, byref(ordinal)) and ordinal.value == 0:
            return number
    return None


if __name__ == "__main__" and (found := find(sys.argv[1].lower())) is not None:
    print(found)
