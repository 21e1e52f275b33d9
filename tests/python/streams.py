"""A CUDA stream that a test can hold up, on the fake driver and on a real one."""

import collections
import contextlib
import ctypes
import gc
import threading

from machine import DRIVER

import headrace as hr
from headrace import _core
from headrace._memory.frameworks.base import Native

_NON_BLOCKING = 1


def _call(name, *arguments):
    assert getattr(DRIVER, name)(*arguments) == 0, name


@contextlib.contextmanager
def _primary_context():
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))


def _address(array):
    return ctypes.c_uint64(array.__cuda_array_interface__["data"][0])


class Stream:
    def __init__(self):
        self._flag = hr.empty(1, "uint32", memory="mapped")
        self._count = self._flag.numpy()
        self._handle = ctypes.c_void_p()
        with _primary_context():
            _call("cuStreamCreate", ctypes.byref(self._handle), _NON_BLOCKING)

    def __cuda_stream__(self):
        return 0, self._handle.value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.synchronize()
        with _primary_context():
            _call("cuStreamDestroy_v2", self._handle)

    @property
    def is_held(self):
        return self._count[0] == 0

    @contextlib.contextmanager
    def held(self, seconds=10):
        """Holds later work until `release`, the end of the block, or that time.

        Freeing GPU memory waits for every stream, so garbage is left alone meanwhile. Loading a
        kernel may wait too: do the same work once beforehand.
        """
        gc.disable()
        self._count[0] = 0
        with _primary_context():
            _call("cuStreamWaitValue32_v2", self._handle, _address(self._flag), 1, 0)
        timer = threading.Timer(seconds, self.release)
        timer.start()
        try:
            yield
        finally:
            self.release()
            timer.cancel()
            timer.join()
            gc.enable()
            self.synchronize()

    def release(self):
        self._count[0] = 1

    def copy(self, destination, source):
        """Queues a copy between arrays on the GPU."""
        size = ctypes.c_size_t(source.nbytes)
        with _primary_context():
            _call("cuMemcpyAsync", _address(destination), _address(source), size, self._handle)

    def synchronize(self):
        with _primary_context():
            _call("cuStreamSynchronize", self._handle)


class CachingFramework:
    """Makes `hr.Array` act as PyTorch and CuPy do, which the fake driver cannot run.

    There is a `current` stream, and freed memory goes at once to the next array that is made under
    the same stream as it was.
    """

    def __init__(self, monkeypatch, current):
        self.current = current
        pools = collections.defaultdict(_core.Recycler)
        maker, view = Native.maker, Native.view

        def current_stream(_, device):
            return self.current.__cuda_stream__()[1], device

        def pooled_maker(native, form, device):
            return lambda *_: maker(native, form, device)(pools[self.current])

        def view_with_stream(native, array):
            return view(native, array)._replace(stream=current_stream(native, 0))

        monkeypatch.setattr(Native, "current_stream", current_stream)
        monkeypatch.setattr(Native, "maker", pooled_maker)
        monkeypatch.setattr(Native, "view", view_with_stream)
