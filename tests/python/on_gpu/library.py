"""What an array library does with a GPU's driver: its own memory, streams and tensors."""

import ctypes
import math
import os
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pillion

API = os.environ["PILLION_TEST_API"]
DEVICE = f"{API}:0"
SHAPE = (1, 64)
# A float32 whose four bytes are equal.
BYTE, FILLED = 0x3C, np.frombuffer(b"\x3c" * 4, np.float32)[0]


def _open_driver():
    pillion.DeviceTensor(DEVICE, 0, "float32", [0], None)
    if API == "hip":
        with open("/proc/self/maps") as maps:
            paths = (line.split()[-1] for line in maps if "hip" in line.rsplit("/")[-1])
            return ctypes.CDLL(next(paths))
    return ctypes.CDLL("libcuda.so.1")


_driver = _open_driver()


def call(hip, cuda, *arguments):
    if API == "cuda":
        context = c_void_p()
        assert _driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
        assert _driver.cuCtxSetCurrent(context) == 0
    assert getattr(_driver, hip if API == "hip" else cuda)(*arguments) == 0


def leaks_virtual_memory():
    version = ctypes.c_int()
    call("hipRuntimeGetVersion", "cuDriverGetVersion", byref(version))
    return API == "hip" and version.value < 70_100_000


def new_stream():
    """One that the default stream does not wait for."""
    stream = c_void_p()
    call("hipStreamCreateWithFlags", "cuStreamCreate", byref(stream), 1)
    return stream.value


def synchronize():
    call("hipDeviceSynchronize", "cuCtxSynchronize")


def copy(to, source, size, stream=None):
    kind = [4] if API == "hip" else []
    arguments = c_void_p(to), c_void_p(source), c_size_t(size), *kind, c_void_p(stream)
    call("hipMemcpyAsync", "cuMemcpyAsync", *arguments)


def allocate(size):
    address = c_void_p()
    call("hipMalloc", "cuMemAlloc_v2", byref(address), c_size_t(size))
    return address.value


def map_pages(size):
    """Virtual memory, as PyTorch's expandable segments have it, which has no IPC handle."""
    size = c_size_t(-(-size // (2 << 20)) * (2 << 20))
    pinned = on_device = 1
    properties = (ctypes.c_int * 8)(pinned, 0, on_device, 0)
    read_write = (ctypes.c_int * 3)(on_device, 0, 3)
    pages, address, zero = c_void_p(), c_void_p(), c_uint64(0)
    call("hipMemCreate", "cuMemCreate", byref(pages), size, properties, zero)
    call("hipMemAddressReserve", "cuMemAddressReserve", byref(address), size, zero, zero, zero)
    call("hipMemMap", "cuMemMap", address, size, zero, pages, zero)
    call("hipMemSetAccess", "cuMemSetAccess", address, size, read_write, c_size_t(1))
    return address.value


class Tensor:
    """float32 in memory of its own, with a fill pending in its library's stream."""

    def __init__(self, shape=SHAPE, allocate=allocate, stream=None):
        self.shape, self.size, self.stream = shape, 4 * math.prod(shape), stream
        self.address = allocate(self.size)
        self.fill(BYTE)

    def fill(self, byte):
        """Only queues that. Gives the value of each element."""
        arguments = c_void_p(self.address), byte, c_size_t(self.size), c_void_p(self.stream)
        call("hipMemsetAsync", "cuMemsetD8Async", *arguments)
        return np.frombuffer(bytes([byte]) * 4, np.float32)[0]

    def write(self, array):
        copy(self.address, array.ctypes.data, self.size, self.stream)
        synchronize()

    def read(self):
        array = np.empty(self.shape, np.float32)
        synchronize()
        copy(array.ctypes.data, self.address, self.size)
        synchronize()
        return array

    def free(self):
        call("hipFree", "cuMemFree_v2", c_void_p(self.address))


class ByDlpack(Tensor):
    def __dlpack__(self, *, stream):
        assert stream is not None and stream != {"hip": 1, "cuda": 0}[API]
        if self.stream is not None:
            event = c_void_p()
            call("hipEventCreateWithFlags", "cuEventCreate", byref(event), 2)
            call("hipEventRecord", "cuEventRecord", event, c_void_p(self.stream))
            call("hipStreamWaitEvent", "cuStreamWaitEvent", c_void_p(stream), event, 0)
            call("hipEventDestroy", "cuEventDestroy_v2", event)
        return pillion.DeviceTensor(DEVICE, self.address, "float32", self.shape, self).__dlpack__()

    def __dlpack_device__(self):
        return {"hip": 10, "cuda": 2}[API], 0


class ByInterface(Tensor):
    @property
    def __cuda_array_interface__(self):
        return interface(self.address, self.shape, stream=self.stream or 1)


def interface(address, shape, **more):
    return {"version": 3, "data": (address, False), "typestr": "<f4", "shape": shape, **more}


def regions(client):
    return own_status(client)["regions"]


def own_status(client):
    return max(client.status()["clients"], key=lambda client: client["id"])
