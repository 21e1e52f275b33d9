"""Stored checksums of tensors that chunk streams and products read in parts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr

ARRAY = np.arange(60, dtype=np.float32).reshape(10, 2, 3)


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(np.float32)


def store(array, path):
    """NumPy computes the checksum of an `.npz` file, and keeps the orders of axes and bytes."""
    if path.suffix == ".npz":
        np.savez(path, w=array)
    else:
        hr.save({"w": array}, path)
    return path


def damage(path, array, at):
    """Flips a bit in byte `at` of the stored array."""
    content = bytearray(path.read_bytes())
    content[content.index(array.tobytes("A")) + at] ^= 1
    path.write_bytes(content)


def verified_by_walk(*arguments, **options):
    with hr.record() as reports:
        for _ in hr.chunks(*arguments, **options):
            pass
    return sum(report.verified_bytes for report in reports)


@given(data=st.data())
def test_a_stream_checks_each_tensor_that_it_covers(folder, device, data):
    kinds = st.sampled_from(
        [(".safetensors", "<f4", "C"), (".npz", "<f4", "C"), (".npz", ">f4", "F")]
    )
    files = []
    for number, (suffix, code, order) in enumerate(
        data.draw(st.lists(kinds, min_size=1, max_size=3))
    ):
        array = (ARRAY + 100 * number).astype(code, order=order)
        files.append((store(array, folder / f"{number}{suffix}"), array))
    paths = [path for path, _ in files]
    options = {
        "size": data.draw(st.integers(1, 600)),
        "overlap": data.draw(st.integers(0, 12)),
        "dtype": data.draw(st.sampled_from([None, "float64"])),
        "device": device,
    }
    assert verified_by_walk(paths, **options) == len(paths) * ARRAY.nbytes

    number = data.draw(st.integers(0, len(files) - 1))
    damage(*files[number], data.draw(st.integers(0, ARRAY.nbytes - 1)))
    reached = 0
    with pytest.raises(hr.ChecksumError, match="'w' is damaged") as caught:  # noqa: PT012
        for rows, _ in hr.chunks(paths, with_rows=True, **options):
            reached = rows.stop
    assert caught.value.path == str(paths[number])
    assert reached < (number + 1) * len(ARRAY)
    assert verified_by_walk(paths, verify=False, **options) == 0


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("order", "CF")
def test_chunks_that_the_engine_cuts_further_are_checked(folder, device, dtype, order):
    array = whole_numbers(1100, 301).copy(order)
    path = store(array, folder / "a.npz")
    engine = hr.Engine(threads=1, staging_limit="2MiB")
    options = {"size": "500kB", "dtype": dtype, "device": device, "engine": engine}
    assert verified_by_walk(path, **options) == array.nbytes
    damage(path, array, 777_777)
    with pytest.raises(hr.ChecksumError):
        verified_by_walk(path, **options)


def test_a_tensor_that_is_walked_in_part_does_not_count_as_verified(folder):
    paths = [store(ARRAY, folder / f"{number}.safetensors") for number in range(3)]
    assert verified_by_walk(paths, size=50, start=1, stop=29) == ARRAY.nbytes


@pytest.mark.parametrize("count", [1, 3], ids=["one device", "several"])
@pytest.mark.parametrize(
    ("shapes", "order", "types"),
    [
        (((150, 170), (170, 130)), "C", ("<f4", "<f4")),
        (((70, 100), (100, 210)), "F", (">f4", "<f2")),
        (((150, 170), (170,)), "C", ("<f4", "<f4")),
    ],
)
def test_a_product_checks_both_inputs(folder, device, count, shapes, order, types):
    a, b = (whole_numbers(*it).astype(code, order) for it, code in zip(shapes, types, strict=True))
    out = folder / "c.npy"
    options = {"device": [device] * count, "memory_limit": count * 48 * 1024}
    paths = [store(a, folder / "a.npz"), store(b, folder / "b.npz")]
    assert hr.matmul(*paths, out, **options).verified_bytes == a.nbytes + b.nbytes

    for path, array in zip(paths, (a, b), strict=True):
        damage(path, array, array.nbytes // 3)
        with pytest.raises(hr.ChecksumError, match=path.name):
            hr.matmul(*paths, out, **options)
        np.testing.assert_array_equal(np.load(out), a @ b)
        assert hr.matmul(*paths, folder / "d.npy", verify=False, **options).verified_bytes == 0
        store(array, path)
