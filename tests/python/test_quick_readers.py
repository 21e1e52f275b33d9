"""How a launch reads the arrays of PyTorch and CuPy, which cannot run on the fake driver."""

import ctypes
import functools
import sys
import types

import numpy as np
import pytest
from kernel_sources import TEST_KERNELS
from streams import Stream

import headrace as hr
from headrace._compute.launch_arguments import READERS
from headrace._memory.frameworks.cupy import CuPy
from headrace._memory.frameworks.torch import Torch

pytestmark = pytest.mark.fake_gpu


class ReadSlowlyError(Exception):
    pass


def read_slowly(_):
    raise ReadSlowlyError


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


@pytest.fixture(scope="module")
def scale():
    kernel = hr.Module(TEST_KERNELS).kernel("scale<float>")
    kernel(None, None, 0, 0, threads=0)
    return kernel


@pytest.fixture
def current():
    with Stream() as stream:
        yield stream


@pytest.fixture
def as_cupy(monkeypatch, current):
    class CuPyArray:
        _c_contiguous = True

        def __init__(self, array, dtype="float32", gpu=0, is_contiguous=True):
            self.data = types.SimpleNamespace(ptr=address_of(array), device_id=gpu)
            self.dtype, self.size, self._c_contiguous = np.dtype(dtype), array.size, is_contiguous

    streams = {gpu: types.SimpleNamespace(ptr=current.__cuda_stream__()[1]) for gpu in (0, 1)}
    cuda = types.SimpleNamespace(get_current_stream=streams.get)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=CuPyArray, cuda=cuda))
        reader = CuPy().quick_reader(CuPyArray, read_slowly)
    monkeypatch.setitem(READERS, CuPyArray, reader)
    return CuPyArray


@functools.cache  # A table must last as long as the process.
def exchange_table_for_a_gpu(torch):
    """PyTorch's own C functions for DLPack, but that they put each tensor on the first GPU."""
    api, name = ctypes.pythonapi, ctypes.c_char_p(b"dlpack_exchange_api")
    opened = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    wrapped = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    describing = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    theirs = opened(("PyCapsule_GetPointer", api))(torch.Tensor.__dlpack_c_exchange_api__, name)
    table = (ctypes.c_void_p * 7).from_buffer_copy(ctypes.string_at(theirs, 56))
    describe = describing(table[5])

    @describing
    def describe_as_on_a_gpu(tensor, description):
        try:
            describe(tensor, description)
        except RuntimeError:
            return -1
        (ctypes.c_int32 * 2).from_address(description + 8)[:] = 2, 0
        return 0

    table[5] = ctypes.cast(describe_as_on_a_gpu, ctypes.c_void_p)
    return wrapped(("PyCapsule_New", api))(table, name, None), (table, name, describe_as_on_a_gpu)


@pytest.fixture
def as_torch(monkeypatch, current):
    torch = pytest.importorskip("torch")
    capsule = exchange_table_for_a_gpu(torch)[0]
    handle = current.__cuda_stream__()[1]
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {0: handle}.get, raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", capsule)
        reader = Torch().quick_reader(torch.Tensor, read_slowly)
    monkeypatch.setitem(READERS, torch.Tensor, reader)

    def tensor_of(array, dtype="float32"):
        memory = (ctypes.c_byte * array.nbytes).from_address(address_of(array))
        return torch.frombuffer(memory, dtype=getattr(torch, dtype))

    return tensor_of


@pytest.fixture(params=["as_cupy", "as_torch"])
def theirs(request):
    return request.getfixturevalue(request.param)


def test_a_launch_is_queued_on_the_current_stream(scale, theirs, current):
    x, y = hr.to_device(np.float32([1, 2])), hr.to_device(np.float32([0, 0]))
    arguments = theirs(x), theirs(y), 3, 2
    with current.held():
        scale(*arguments, threads=2)
        assert y.numpy().tolist() == [0, 0]
    assert y.numpy().tolist() == [3, 6]


def test_the_type_and_the_size_are_checked(scale, theirs):
    x = hr.to_device(np.arange(6, dtype=np.float32))
    with pytest.raises(hr.SignatureError, match=r"parameter 2 .* array of int32"):
        scale(theirs(x), theirs(x, "int32"), 1, 1, threads=1)
    with pytest.raises(hr.OutOfRangeError, match="holds 16 bytes, and was given 24"):
        hr.Module(TEST_KERNELS).set("weights", theirs(x))


def test_an_unusual_cupy_array_is_not_read_quickly(scale, as_cupy):
    x = hr.empty(4)
    for unusual in ({"is_contiguous": False}, {"dtype": ">f4"}, {"dtype": "i2,i2"}, {"gpu": -1}):
        with pytest.raises(ReadSlowlyError):
            scale(as_cupy(x, **unusual), x, 1, 1, threads=1)
    with pytest.raises(hr.ArgumentError, match="memory on cuda:1"):
        scale(as_cupy(x, gpu=1), x, 1, 1, threads=1)


def test_a_dense_view_of_a_tensor_passes(scale, as_torch, current):
    x = hr.to_device(np.arange(6, dtype=np.float32))
    tensor = as_torch(x)
    scale(tensor.view(3, 2)[2:].T, tensor[1], 2, 2, threads=2)
    current.synchronize()
    assert x.numpy().tolist() == [0, 8, 10, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:.*nested")
def test_an_unusual_tensor_is_not_read_quickly(scale, as_torch):
    import torch

    freed = torch.ones(8)
    views_of_freed = [freed, freed[4:]]
    freed.untyped_storage().resize_(0)
    for unusual in (
        *views_of_freed,
        torch.ones(4)[::2],
        torch.ones(2, 2).T,
        torch.ones(1).expand(2),
        torch.ones(0),
        torch.ones(1, dtype=torch.complex64).conj(),
        torch.ones(1, dtype=torch.complex64).conj().imag,
        torch.empty(2, dtype=torch.float4_e2m1fn_x2),
        torch.ones(2).to_sparse(),
        torch.nested.nested_tensor([torch.ones(2)]),
    ):
        with pytest.raises(ReadSlowlyError):
            scale(unusual, None, 1, 0, threads=0)
