import ctypes
import re
import threading

import numpy as np
import pytest
from kernel_sources import TEST_KERNELS
from machine import GPU
from processes import run_python
from streams import Stream

import headrace as hr
from headrace._compute.launch_arguments import READERS

pytestmark = pytest.mark.gpu

PAIR = np.dtype([("first", "i4"), ("second", "f8")], align=True)
ECHOED = {
    "flag": True,
    "vector": (1, -2, 3, 2**31 - 1),
    "tiny": -128,
    "wide": 0.1,
    "small": 65535,
    "size": 2**64 - 1,
    "narrow": 3,
    "pair": np.array((7, 2.5), PAIR)[()],
    "integer": np.uint8(200),
}
ECHO = np.dtype(
    [
        *[("vector", "4i4"), ("pair", PAIR), ("wide", "f8"), ("size", "u8"), ("narrow", "f4")],
        *[("integer", "i4"), ("small", "u2"), ("tiny", "i1"), ("flag", "?"), ("padding", "i4")],
    ]
)
LONG = 30_000_000  # Clock ticks.


@pytest.fixture(scope="module")
def module():
    return hr.Module(TEST_KERNELS)


@pytest.fixture(scope="module")
def scale(module):
    return module.kernel("scale<float>")


@pytest.fixture(scope="module")
def add(module):
    kernel = module.kernel("add")
    kernel(None, 0, 0, threads=0)  # Loading it may wait for a held stream.
    return kernel


def echo(module, **changes):
    out = np.zeros(1, ECHO)
    module.kernel("echo")(hr.Out(out), *(ECHOED | changes).values(), threads=1)
    return out[0]


def test_a_textbook_kernel_runs_as_it_would_in_pycuda(module):
    a, b = np.random.default_rng(0).random((2, 400), np.float32)
    result = np.zeros_like(a)
    module.kernel("product")(hr.Out(result), hr.In(a), hr.In(b), block=(400, 1, 1), grid=(1, 1))
    assert np.array_equal(result, a * b)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_arrays_stay_on_the_gpu_between_launches(module, name, dtype):
    values = np.random.default_rng(0).random(100_001).astype(dtype)
    y = hr.empty(values.shape, dtype)
    module.kernel(f"scale<{name}>")(hr.In(values), y, 2.0, y.size, threads=y.size)
    module.kernel(f"scale<{name}>")(y, hr.InOut(y), 4, y.size, threads=y.size, block=64)
    assert np.array_equal(y.numpy(), values * 8)


def test_in_takes_the_values_that_the_user_sees(scale):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    frozen = values.copy()
    frozen.flags.writeable = False
    for given in (values.T, values[:, ::2], values.astype(">f4"), frozen):
        result = np.ones(given.size + 1, np.float32)
        scale(hr.In(given), hr.Out(result), 1, given.size, threads=given.size)
        assert result.tolist() == [*given.flat, 0]


def test_values_are_converted_and_aligned(module):
    echoed = echo(module)
    assert all(np.array_equal(echoed[name], value) for name, value in ECHOED.items())


def test_values_come_in_other_forms_too(module):
    class Pair(ctypes.Structure):
        _fields_ = (("first", ctypes.c_int), ("second", ctypes.c_double))

    forms = {"vector": np.int32([4, 3, 2, 1]), "pair": Pair(1, 0.5), "small": ctypes.c_ushort(9)}
    echoed = echo(module, **forms, flag=np.False_, narrow=np.float16(-np.inf), wide=-(10**30))
    assert echoed["vector"].tolist() == [4, 3, 2, 1]
    assert echoed[["pair", "small", "flag", "narrow"]].item() == ((1, 0.5), 9, False, -np.inf)
    assert echoed["wide"] == -1e30


@pytest.mark.parametrize(
    "change",
    [
        {"tiny": 128},
        {"small": -1},
        {"size": -1},
        {"size": 2**64},
        {"size": 10**400},
        {"wide": 10**400},
        {"integer": np.int64(2**31)},
        {"narrow": 1e39},
        {"flag": 2},
        {"vector": (0, 0, 0, 2**31)},
    ],
)
def test_a_number_that_does_not_fit_is_refused(module, change):
    place = list(ECHOED).index(*change) + 2
    with pytest.raises(hr.OutOfRangeError, match=rf"echo\(Echo\*, bool.*parameter {place} .* hold"):
        echo(module, **change)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"integer": 2.0}, "was given 2.0. Give an integer"),
        ({"integer": None}, "was given null"),
        ({"integer": "2"}, "not str"),
        ({"narrow": 1j}, "Give a number"),
        ({"vector": (1, 2, 3)}, "Give 4 numbers"),
        ({"vector": (1, 2, 3, "4")}, "must be a number, not str"),
        ({"vector": np.ones(4, np.float32)}, "Convert it to int32"),
        ({"pair": bytes(12)}, "of 16 bytes"),
    ],
)
def test_a_value_of_another_kind_is_refused(module, change, words):
    with pytest.raises(TypeError, match=words):
        echo(module, **change)


def test_arrays_are_held_against_the_signature(scale):
    x, host = hr.empty(4), np.ones(4, np.float32)
    signature = re.escape("scale<float>(const float*, float*, float, unsigned long)")
    for arguments, words in (
        ((x, x, 2), "takes 4 arguments, and was given 3"),
        ((hr.In(np.ones(4)), x, 2, 4), r"parameter 1 \(const float\*\) was given .* float64"),
        ((x, hr.empty(4, "int32"), 2, 4), "parameter 2 .* Convert it to float32"),
        ((hr.In(np.zeros(1, PAIR)), x, 2, 4), "array of records"),
        ((hr.Out(host), x, 2, 4), "cannot write"),
        ((2, x, x, 4), "Give an array"),
        ((x, x, x, 4), "Give a number"),
        ((host, x, 2, 4), "cannot reach. Pass it as In, Out or InOut"),
    ):
        with pytest.raises(hr.ArgumentError, match=f"{signature}: .*{words}"):
            scale(*arguments, threads=4)
    for output, words in (
        (np.ones(8, np.float32)[::2], "non-contiguous"),
        (np.broadcast_to(host, 4), "read-only"),
        (host.astype(">f4"), "no type '>f4'"),
    ):
        with pytest.raises(hr.ArgumentError, match=f"{signature}: parameter 2: .*{words}"):
            scale(x, hr.Out(output), 2, 4, threads=4)
    with pytest.raises(TypeError, match=f"{signature}: parameter 3: .* must be a number"):
        scale((1,), (4,), (x, x, 2, 4))  # As CuPy would take them.


class Foreign:
    def __init__(self, array, offset=0, is_read_only=False):
        interface = array.__cuda_array_interface__
        self.array = array
        self.__cuda_array_interface__ = interface | {
            "data": (interface["data"][0] + offset, is_read_only)
        }


def test_a_strangers_gpu_array_passes_as_it_is(scale):
    x, y = hr.to_device(np.float32([1, 2])), hr.empty(2)
    frozen = Foreign(x, is_read_only=True)
    scale(frozen, Foreign(y), 3, 2, threads=2)
    assert y.numpy().tolist() == [3, 6]
    with pytest.raises(hr.SignatureError, match=r"parameter 2 .* read-only"):
        scale(y, frozen, 3, 2, threads=2)
    with pytest.raises(hr.ArgumentError, match="multiple of 4"):
        scale(Foreign(x, offset=2), y, 3, 1, threads=1)


@pytest.mark.parametrize("memory", ["mapped", "pinned"])
def test_mapped_memory_passes_with_no_copy_and_is_complete_on_return(module, scale, memory):
    y = hr.empty(3, memory=memory)
    view = y.numpy()
    view[:] = 1, 2, 3
    for given, expected in ((y, [2, 4, 6]), (view, [4, 8, 12])):
        module.kernel("spin")(LONG, threads=1)
        scale(given, given, 2, 3, threads=3)
        assert view.tolist() == expected


def test_managed_memory_passes(scale):
    y = hr.empty(2, memory="managed")
    scale(hr.In(np.float32([1, 2])), y, 2, 2, threads=2)
    assert y.numpy().tolist() == [2, 4]


@pytest.mark.parametrize("shape", [(1,), (5000,), (33, 70), (3, 2000), (7, 5, 130), (1, 1, 70)])
def test_threads_covers_each_place_once(module, shape):
    sizes = (*shape, 1, 1)[:3]
    visits = np.zeros(sizes[::-1], np.int32)
    module.kernel("visit")(hr.InOut(visits), *sizes, threads=shape)
    assert (visits == 1).all()


def test_an_empty_launch_does_nothing(scale):
    empty = np.empty(0, np.float32)
    assert scale(hr.In(empty), hr.empty(0), 1, 0, threads=0) is None
    assert scale(hr.In(empty), hr.Out(empty), 1, 0, grid=0, block=32) is None


@pytest.mark.parametrize(
    ("sizes", "error", "words"),
    [
        ({}, hr.ArgumentError, "size is not given"),
        ({"grid": 1}, hr.ArgumentError, "size is not given"),
        ({"threads": 1, "grid": 1}, hr.ArgumentError, "both threads and a grid"),
        ({"threads": (1, 1, 1, 1)}, hr.ArgumentError, "threads has 4 sizes"),
        ({"threads": -1}, hr.ArgumentError, "threads is negative"),
        ({"grid": 10 / 2, "block": 1}, TypeError, "grid must be an integer, not float"),
        ({"block": (64, 64)}, hr.OutOfRangeError, "1 to 1024 threads"),
        ({"block": 0}, hr.OutOfRangeError, "1 to 1024 threads"),
        ({"grid": (1, 65536), "block": 1}, hr.OutOfRangeError, "65535"),
        ({"grid": 2**32 + 1, "block": 1}, hr.OutOfRangeError, "2147483647"),
        ({"block": 1, "shared_bytes": 2**32}, hr.OutOfRangeError, "shared memory, and can have"),
    ],
)
def test_bad_sizes_are_named(add, sizes, error, words):
    with pytest.raises(error, match=words):
        add(hr.empty(1, "int32"), 1, 0, **sizes)


def test_shared_memory_goes_past_48_kib(module):
    x, words = np.int32([41]), 15_000
    module.kernel("through_shared")(hr.InOut(x), words - 1, threads=1, shared_bytes=4 * words)
    assert x[0] == 42


def test_a_constant_is_set_by_its_type_and_after_earlier_kernels(module):
    x = hr.to_device(np.ones(4, np.float32))
    module.set("weights", np.float32([1, 2, 3, 4]))
    with Stream() as stream:
        module.kernel("spin")(LONG, threads=1, stream=stream)
        module.kernel("weigh")(x, block=4, stream=stream)
        module.set("weights", [10, 0.5])
    module.kernel("weigh")(x, block=4)
    assert x.numpy().tolist() == [10, 1, 9, 16]
    assert module.get("weights").tolist() == [10, 0.5, 3, 4]
    with pytest.raises(hr.SignatureError, match="Convert it to float32"):
        module.set("weights", np.ones(2))
    with pytest.raises(hr.OutOfRangeError, match="holds 16 bytes, and was given 20"):
        module.set("weights", [0] * 5)


def _by_file(array, folder, **options):
    with hr.File(folder / "bytes", "w") as file:
        file.write(array, **options)
    return np.fromfile(folder / "bytes", np.int32)


def _by_kernel(array, stream, add):
    add(array, 0, 1, threads=1, stream=stream)
    return array.numpy()


def _by_dlpack(array, stream):
    class Consumer:
        __dlpack_device__ = array.__dlpack_device__

        def __dlpack__(self, **_):
            return array.__dlpack__(stream=stream.__cuda_stream__()[1])

    consumer, copy = Consumer(), bytearray(4)
    view = hr._memory.buffers.source(consumer)
    hr._core.copy(
        hr._memory.buffers.source(copy).region, view.region, (stream.__cuda_stream__()[1], 0)
    )
    return np.frombuffer(copy, np.int32)


def _by_save(array, folder):
    hr.save(array, folder / "x.npy")
    return np.load(folder / "x.npy")


@pytest.mark.parametrize("is_default", [True, False])
@pytest.mark.parametrize(
    "way", ["numpy", "to_device", "file", "file_on_stream", "save", "kernel", "dlpack", "interface"]
)
def test_whatever_reads_an_array_comes_after_its_kernel(add, folder, way, is_default):
    x = hr.to_device(np.int32([1]))
    with Stream() as first, Stream() as second, first.held(seconds=0.05):
        if is_default:
            gate = hr.empty(1, "int32")
            add(gate, 0, 0, threads=1, stream=first)
            add(gate, 0, 0, threads=1)  # Now the default stream is held too.
        add(x, 1, 1, threads=1, stream=None if is_default else first)
        seen = {
            "numpy": x.numpy,
            "to_device": lambda: hr.to_device(x).numpy(),
            "file": lambda: _by_file(x, folder),
            "file_on_stream": lambda: _by_file(x, folder, stream=second),
            "save": lambda: _by_save(x, folder),
            "kernel": lambda: _by_kernel(x, second, add),
            "dlpack": lambda: _by_dlpack(x, second),
            "interface": lambda: _by_file(Foreign(x), folder, stream=second),
        }[way]()
    assert seen.tolist() == [2]


def test_a_launch_returns_at_once_and_a_read_into_its_array_follows_it(add, folder):
    np.int32([50]).tofile(folder / "bytes")
    x = hr.to_device(np.int32([1]))
    with hr.File(folder / "bytes") as file, Stream() as stream:
        file.read(x)
        with stream.held():
            add(x, 1, 1, threads=1, stream=stream)
            reading = file.read_async(x)
            assert stream.is_held
            assert not reading.done()
        reading.wait()
    assert x.numpy().tolist() == [50]


def test_arrays_modules_and_streams_may_go_while_their_kernel_is_queued(module):
    y, other = hr.empty(2), hr.Module(TEST_KERNELS, instances=["scale<float>"])
    kernel, x = other.kernel("scale<float>"), hr.to_device(np.float32([1, 2]))
    kernel(x, y, 1, 2, threads=2)
    with Stream() as stream:
        module.kernel("spin")(LONG, threads=1, stream=stream)
        kernel(x, y, 2, 2, threads=2, stream=stream)
        del other, kernel, x
    assert y.numpy().tolist() == [2, 4]


def test_threads_share_a_module():
    shared, arrays = hr.Module(TEST_KERNELS), [hr.to_device(np.int32([0])) for _ in range(4)]

    def count(array):
        for _ in range(100):
            shared.kernel("add")(array, 1, 1, threads=1)

    threads = [threading.Thread(target=count, args=[array]) for array in arrays]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert [array.numpy()[0] for array in arrays] == [100] * 4


@pytest.mark.fake_gpu
def test_a_module_belongs_to_one_gpu(add):
    x = hr.to_device(np.int32([1]), "cuda:1")
    with pytest.raises(hr.ArgumentError, match="on cuda:1, and the module is for cuda:0"):
        add(x, 1, 1, threads=1)
    hr.Module(TEST_KERNELS, device="cuda:1").kernel("add")(x, 1, 1, threads=1)
    assert x.numpy().tolist() == [2]


@pytest.mark.unsanitized
def test_numpy_is_enough_and_an_exit_or_a_fork_with_a_kernel_queued_is_clean():
    code = f"""
        import os, pathlib, warnings, numpy
        warnings.simplefilter("ignore")
        module, x = hr.Module(pathlib.Path(sys.argv[1])), hr.to_device(numpy.int32([0]))
        module.kernel("add")(x, 1, 1, threads=1)
        if os.fork() == 0:
            try:
                module.kernel("add")(x, 1, 1, threads=1)
            except hr.NoDeviceError:
                del module, x
                os._exit(0)
        print(os.wait()[1], sys.modules.keys() & {{"torch", "cupy", "jax"}})
        module.kernel("spin")({LONG}, threads=1)
    """
    assert run_python(code, TEST_KERNELS) == ["0 set()"]


@pytest.mark.real_gpu("torch")
def test_pytorch_works_between_launches_on_its_current_stream(module, scale):
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(1000, device=GPU)
        y = hr.empty(1000)
        for _ in range(3):
            module.kernel("spin")(LONG, threads=1, stream=torch.cuda.current_stream())
            x += 1
            scale(x, x, 2, 1000, threads=1000)
            scale(x, y, 1, 1000, threads=1000)
        assert not torch.cuda.current_stream().query()
        assert x.tolist() == torch.from_dlpack(y).tolist() == [22] * 1000
    for wrong, words in ((x.double(), "float64"), (x[::2], "contiguous"), (x.cpu(), "reach")):
        with pytest.raises(hr.ArgumentError, match=words):
            scale(wrong, y, 1, 1, threads=1)
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        assert isinstance(READERS[torch.Tensor], hr._core.QuickReader)


@pytest.mark.real_gpu("cupy")
def test_cupy_arrays_pass_on_its_current_stream(module, scale):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, zeros = cupy.ones(1000, "float32"), cupy.zeros(1000, "float32")
        module.kernel("spin")(LONG, threads=1, stream=stream)
        cupy.copyto(x[500:], zeros[500:])
        scale(x[250:], x[250:], 3, 750, threads=750)
        assert x.tolist() == [1] * 250 + [3] * 250 + [0] * 500
        with pytest.raises(hr.ArgumentError, match="contiguous"):
            scale(x[::2], x, 1, 1, threads=1)
    assert isinstance(READERS[cupy.ndarray], hr._core.QuickReader)


@pytest.mark.real_gpu("jax")
def test_a_jax_array_is_read_only(scale):
    import jax

    x, y = jax.device_put(np.float32([1, 2]), jax.devices("gpu")[0]), hr.empty(2)
    scale(x, y, 2, 2, threads=2)
    assert y.numpy().tolist() == [2, 4]
    with pytest.raises(hr.SignatureError, match="read-only"):
        scale(y, x, 2, 2, threads=2)


def test_occupancy_falls_with_small_blocks_and_with_shared_memory(module):
    kernel = module.kernel("add")
    assert 0 < kernel.registers <= 32
    assert kernel.occupancy(256) == kernel.occupancy((16, 16)) == 1
    assert kernel.occupancy(1) == kernel.occupancy(32) < 1
    assert 0 < kernel.occupancy(128, shared_bytes=40_000) < 0.5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"block": 0}, "block"),
        ({"block": 2048}, "1 to 1024 threads"),
        ({"block": 32, "shared_bytes": 1 << 20}, "shared memory"),
    ],
)
def test_there_is_no_occupancy_for_a_launch_that_would_be_refused(module, options, words):
    with pytest.raises(hr.OutOfRangeError, match=words):
        module.kernel("add").occupancy(**options)


@pytest.mark.real_gpu("cupy")
def test_a_kernels_resources_are_those_that_cupy_finds(tmp_path):
    import cupy

    module = hr.Module("""
        extern "C" __global__ void reverse(int* x) {
          __shared__ int all[1000];
          all[threadIdx.x] = x[threadIdx.x];
          __syncthreads();
          x[threadIdx.x] = all[999 - threadIdx.x];
        }
    """)
    (tmp_path / "reverse.cubin").write_bytes(module.image)
    ours = module.kernel("reverse")
    theirs = cupy.RawModule(path=str(tmp_path / "reverse.cubin")).get_function("reverse")
    assert (ours.registers, ours.shared_bytes) == (theirs.num_regs, theirs.shared_size_bytes)
    assert ours.shared_bytes >= 4000
