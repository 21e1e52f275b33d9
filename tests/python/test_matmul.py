"""Products against NumPy's in float64."""

import itertools
import os
import signal
import threading

import ml_dtypes
import numpy as np
import pytest
from machine import GPU
from places import EVERY, MUTABLE, to_numpy
from processes import run_python
from safetensors.numpy import save_file
from streams import CachingFramework, Stream

import headrace as hr

BFLOAT16 = ml_dtypes.bfloat16
TIGHT = "64KiB"


def numbers(shape, dtype="float32", order="C", seed=0):
    random = np.random.default_rng([seed, *shape])
    return np.asarray(random.standard_normal(shape).astype(dtype), order=order)


def saved(path, array):
    np.save(path, array)
    return path.with_suffix(".npy")


def assert_product(result, a, b):
    """Within the rounding of the result's type, plus that of sums in float32 or float64."""
    is_double = 8 in (a.dtype.itemsize, b.dtype.itemsize)
    left, right = a.astype(np.float64), b.astype(np.float64)
    exact = left @ right
    summing = 8 * np.finfo(np.float64 if is_double else np.float32).eps * (abs(left) @ abs(right))
    kind = ml_dtypes.finfo(result.dtype)
    rounding = float(kind.eps) / 2 * abs(exact) + float(kind.smallest_subnormal)
    assert result.shape == np.shape(exact)
    assert (abs(result.astype(np.float64) - exact) <= summing + rounding).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_files_give_a_file(folder, device, dtype, orders):
    a, b = numbers((141, 203), dtype, orders[0]), numbers((203, 97), dtype, orders[1])
    paths = saved(folder / "a", a), saved(folder / "b", b)
    report = hr.matmul(*paths, out=folder / "c.npy", device=device, memory_limit=TIGHT)
    result = np.load(folder / "c.npy")
    assert_product(result, a, b)
    assert (result.dtype, report.dtype, report.shape) == (dtype, dtype, (141, 97))
    assert report.target == device.replace("cpu", "host")
    assert 0 < report.memory_bytes <= 64 << 10
    assert sum(report.routes.values()) == report.bytes == report.read_bytes + result.nbytes


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16, "float32", "float64"])
def test_arrays_in_any_orders_fill_an_array(device, dtype):
    for first, second, third in itertools.product("CF", repeat=3):
        a, b = numbers((70, 90), dtype, first), numbers((90, 110), dtype, second)
        out = np.full((70, 110), np.nan, dtype, third)
        hr.matmul(a, b, out, device=device, memory_limit=TIGHT)
        assert_product(out, a, b)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "shapes",
    [
        ((300, 200), (200,)),
        ((200,), (200, 300)),
        ((9000,), (9000,)),
        ((300, 200), (200, 1)),
        ((1, 200), (200, 300)),
        ((200, 1), (1, 300)),
        ((65, 70), (70, 33)),
        ((0, 5), (5, 7)),
        ((5, 7), (7, 0)),
        ((5, 0), (0, 7)),
        ((0,), (0,)),
    ],
    ids=str,
)
def test_vectors_and_odd_shapes_follow_numpy(folder, device, shapes, order):
    a, b = (numbers(shape, order=order, seed=seed) for seed, shape in enumerate(shapes))
    options = {"device": device, "memory_limit": "24KiB"}
    hr.matmul(saved(folder / "a", a), saved(folder / "b", b), folder / "c.npy", **options)
    assert_product(np.load(folder / "c.npy"), a, b)
    out = np.full(np.shape(a @ b), np.nan, np.float32, order)
    hr.matmul(a, b, out, **options)
    assert_product(out, a, b)


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16])
def test_half_types_are_summed_in_float32_across_tiles(device, dtype):
    """The sum passes 65,504 on its way, and in a half type would lose the small terms."""
    a = np.repeat([[64, 1 / 64, -64]] * 2, 2048, axis=1).astype(dtype)
    out = np.empty((2, 2), dtype)
    report = hr.matmul(a, np.ones((6144, 2), dtype), out, device=device, memory_limit="4KiB")
    assert report.memory_bytes < a.nbytes / 4
    assert (out == 32).all()


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        ("float32", "float64", "float64"),
        ("float16", "float32", "float32"),
        (">f4", "<f4", "float32"),
        (">f2", ">f8", "float64"),
    ],
)
def test_mixed_types_and_byte_orders_are_converted(folder, device, first, second, common):
    a, b = numbers((70, 90), first, "F"), numbers((90, 50), second)
    for inputs in ((a, b), (saved(folder / "a", a), saved(folder / "b", b))):
        result = np.asarray(hr.matmul(*inputs, device=device, memory_limit=TIGHT))
        assert result.dtype == common
        assert_product(result, a, b)


def test_bfloat16_comes_from_safetensors_and_goes_to_a_file_as_float32(folder, device):
    a, b = numbers((70, 90), BFLOAT16), numbers((90, 50), BFLOAT16)
    save_file({"weight": a}, folder / "a.safetensors")
    report = hr.matmul(folder / "a.safetensors", b, folder / "c.npy", device=device)
    assert "no bfloat16" in report.notes[0]
    assert np.load(folder / "c.npy").dtype == report.dtype == "float32"
    assert_product(np.load(folder / "c.npy"), a, b)


def test_a_float16_result_overflows_to_infinity_as_in_numpy_unless_out_is_wider(device):
    a, b = np.float16([[200, 200], [-200, -200], [1, 1]]), np.float16([200, 200])
    with np.errstate(over="ignore"):
        assert hr.matmul(a, b, device=device).tolist() == (a @ b).tolist() == [np.inf, -np.inf, 400]
    hr.matmul(a, b, wide := np.empty(3, np.float32), device=device)
    assert wide.tolist() == [80000, -80000, 400]


def test_infinities_and_nans_spread_as_in_numpy(device):
    a, b = np.ones((70, 70), np.float32), np.ones((70, 70), np.float32)
    a[3, 69], b[0, 40] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(hr.matmul(a, b, device=device, memory_limit="24KiB"), a @ b)


@pytest.mark.gpu
def test_tf32_is_used_only_when_asked():
    a, b = numbers((256, 256)), numbers((256, 256), seed=1)
    assert_product(hr.matmul(a, b, device=GPU), a, b)
    error = abs(hr.matmul(a, b, device=GPU, tf32=True) - a.astype(np.float64) @ b).max()
    assert 1e-3 < error < 0.1
    out = np.empty_like(a)
    assert "TF32 was not used" in hr.matmul(a, b, out, tf32=True).notes[0]
    assert_product(out, a, b)


@pytest.mark.parametrize("place", EVERY)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_new_result_is_of_the_inputs_framework_and_device(folder, place, dtype):
    a, b = numbers((70, 90), dtype), numbers((90, 130), dtype)
    with hr.record() as reports:
        result = hr.matmul(saved(folder / "a", a), place.put(b), memory_limit="24KiB")
    assert place.holds(result)
    assert_product(to_numpy(result), a, b)
    assert [report.target for report in reports] == [place.device.replace("cpu", "host")]


@pytest.mark.parametrize("place", MUTABLE)
def test_arrays_on_the_device_are_used_where_they_lie(place):
    a, b = numbers((70, 90)), numbers((90, 50))
    out = place.put(np.full((70, 50), np.nan, np.float32))
    right = place.put(b.T.copy()).T if place.framework else place.put(b)
    report = hr.matmul(place.put(a), right, out)
    assert (report.bytes, report.memory_bytes, report.limit) == (0, 0, "arithmetic")
    assert_product(to_numpy(out), a, b)


@pytest.mark.gpu
def test_a_new_result_follows_the_last_use_of_its_memory_on_another_stream(monkeypatch):
    a = numbers((40, 40))
    on_gpu, zeros = hr.to_device(a), hr.to_device(np.zeros_like(a))
    with Stream() as current, Stream() as named:
        CachingFramework(monkeypatch, current)
        earlier = hr.matmul(on_gpu, on_gpu)
        with current.held(seconds=0.3):
            current.copy(earlier, zeros)
            del earlier
            result = hr.matmul(on_gpu, on_gpu, stream=named)
    assert_product(result.numpy(), a, a)


def test_a_strided_input_is_copied_and_a_memory_map_is_not(folder, device):
    a, b = numbers((70, 180))[:, ::2], numbers((90, 50))
    mapped = np.load(saved(folder / "b", b), mmap_mode="r")
    out = np.lib.format.open_memmap(folder / "c.npy", "w+", np.float32, (70, 50))
    hr.matmul(a, mapped, out, device=device)
    assert_product(np.load(folder / "c.npy"), a, b)


def test_the_same_file_may_be_both_inputs(folder, device):
    a = numbers((90, 90))
    path = saved(folder / "a", a)
    assert_product(hr.matmul(path, str(path), device=device, memory_limit=TIGHT).numpy(), a, a)


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_large_tiles_on_a_real_gpu(folder, dtype):
    a, b = numbers((2500, 3001), dtype), numbers((3001, 2703), dtype, "F")
    out = np.empty((2500, 2703), dtype)
    hr.matmul(saved(folder / "a", a), b, out, device=GPU, memory_limit="32MiB")
    assert_product(out, a, b)


SQUARE = numbers((40, 40))


@pytest.mark.parametrize(
    ("a", "options", "error", "words"),
    [
        (numbers((40, 41)), {}, ValueError, r"do not match.*\[40, 41\].*\[40, 40\]"),
        (numbers((2, 40, 40)), {}, ValueError, "a matrix or a vector"),
        (np.float32(2), {}, ValueError, "a matrix or a vector"),
        (SQUARE.astype("int32"), {}, hr.UnsupportedError, "int32"),
        (SQUARE.astype("complex64"), {}, hr.UnsupportedError, "complex64"),
        (SQUARE.astype("U3"), {}, hr.UnsupportedError, "only NumPy has"),
        ([[1.0] * 40], {}, TypeError, "not list"),
        ("gone.npy", {}, FileNotFoundError, "gone.npy"),
        (SQUARE, {"memory_limit": 100}, ValueError, "too small for one tile"),
        (SQUARE, {"memory_limit": -1}, ValueError, "negative"),
        (SQUARE, {"memory_limit": "much"}, ValueError, "much"),
        (SQUARE, {"device": "cuda:63"}, hr.NoDeviceError, "GPU"),
        (SQUARE, {"out": np.empty((40, 41), "f4")}, ValueError, r"shape \[40, 41\]"),
        (SQUARE, {"out": np.empty((40, 40), "i4")}, hr.UnsupportedError, "int32"),
        (SQUARE, {"out": np.empty((40, 40), ">f4")}, hr.UnsupportedError, "byte order"),
        (SQUARE, {"out": np.empty((40, 80), "f4")[:, ::2]}, ValueError, "non-contiguous"),
        (
            SQUARE,
            {"out": np.frombuffer(bytes(6400), "f4").reshape(40, 40)},
            ValueError,
            "read-only",
        ),
        (SQUARE, {"out": SQUARE.T}, ValueError, "also an input"),
        (SQUARE, {"out": "c.npz"}, ValueError, "suffix .npy"),
        (SQUARE, {"out": "nowhere/c.npy"}, FileNotFoundError, "nowhere"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(folder, monkeypatch, a, options, error, words):
    monkeypatch.chdir(folder)
    with pytest.raises(error, match=words) as raised:
        hr.matmul(a, SQUARE, **({"out": "c.npy"} | options))
    assert isinstance(raised.value, hr.Error)
    assert not list(folder.iterdir())


def test_files_that_cannot_be_tiled_are_refused(folder):
    np.savez(folder / "two.npz", SQUARE, SQUARE)
    np.savez_compressed(folder / "packed.npz", SQUARE)
    cut = saved(folder / "cut", SQUARE)
    os.truncate(cut, 1000)
    for name, words in [("two.npz", "2 arrays"), ("packed.npz", "compressed"), (cut, "cut short")]:
        with pytest.raises(ValueError, match=words):
            hr.matmul(folder / name, SQUARE)
    np.savez(folder / "one.npz", SQUARE)
    assert_product(hr.matmul(folder / "one.npz", SQUARE), SQUARE, SQUARE)


def test_an_input_under_another_name_is_no_output(folder):
    path = saved(folder / "a", SQUARE)
    (folder / "soft.npy").symlink_to(path)
    (folder / "hard.npy").hardlink_to(path)
    names = [path, folder / "soft.npy", folder / "hard.npy", path.as_uri()]
    for source in (path, np.load(path, mmap_mode="r")):
        for out in (*names, np.load(path, mmap_mode="r+")):
            with pytest.raises(ValueError, match="also an input"):
                hr.matmul(SQUARE, source, out)
    np.testing.assert_array_equal(np.load(path), SQUARE)


def test_a_file_url_does_not_replace_another_format(folder):
    (folder / "notes").write_text("keep me")
    with pytest.raises(ValueError, match=r"not a \.npy file"):
        hr.matmul(SQUARE, SQUARE, (folder / "notes").as_uri())
    assert (folder / "notes").read_text() == "keep me"


def test_two_maps_of_one_file_may_not_overlap(folder):
    np.stack([SQUARE] * 3).tofile(folder / "three.bin")
    inputs, outputs = (np.memmap(folder / "three.bin", np.float32, mode) for mode in ("r", "r+"))
    a = inputs[1600:3200].reshape(40, 40)
    shifted = np.memmap(folder / "three.bin", np.float32, "r+", 4 * 3199, (40, 40))
    for out in (shifted, outputs[1:1601], np.asarray(outputs)[1600:3200]):
        with pytest.raises(ValueError, match="also an input"):
            hr.matmul(SQUARE, a, out.reshape(40, 40))
    for out in (outputs[:1600], outputs[3200:]):
        hr.matmul(SQUARE, a, out.reshape(40, 40))
        assert_product(out.reshape(40, 40), SQUARE, SQUARE)


def test_ctrl_c_abandons_the_product(folder):
    path = saved(folder / "a", np.zeros((3000, 3000), np.float32))
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        hr.matmul(path, path, folder / "c.npy", memory_limit="24KiB")
    timer.join()
    assert list(folder.iterdir()) == [path]


@pytest.mark.unsanitized
def test_host_memory_does_not_grow_with_the_input(folder):
    """The files are sparse, and their rows are read in short parts that lie far apart."""
    for name, rows in (("small", 256), ("large", 2560)):
        np.lib.format.open_memmap(folder / f"{name}.npy", "w+", np.float32, (rows, 32768))
    np.lib.format.open_memmap(folder / "b.npy", "w+", np.float32, (32768, 32))
    code = """
        hr.matmul(sys.argv[1], sys.argv[2], sys.argv[3], memory_limit="2MiB")
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    small, large = (
        int(run_python(code, folder / f"{name}.npy", folder / "b.npy", folder / "c.npy")[0])
        for name in ("small", "large")
    )
    assert large < small + 8192


def test_openblas_is_numpys_own_if_that_is_loaded_and_else_the_systems(folder):
    path = saved(folder / "a", np.full((40, 40), 2, np.float32))
    code = """
        {}
        import struct
        print(struct.unpack_from("f", hr.matmul(sys.argv[1], sys.argv[1]).tobytes())[0])
        print(len({{line.split()[-1] for line in open("/proc/self/maps") if "openblas" in line}}))
    """
    for first in ("", "import numpy"):
        assert run_python(code.format(first), path) == ["160.0", "1"]
