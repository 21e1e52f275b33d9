import re

import numpy as np
import pytest
from conftest import BUILD


@pytest.fixture
def files(tmp_path):
    random = np.random.default_rng(1)
    for name, shape in (("a", (150, 170)), ("b", (170, 130)), ("x", (170,))):
        np.save(tmp_path / name, random.integers(-8, 9, shape).astype("float32"))
    return [tmp_path / f"{name}.npy" for name in "abxc"]


def test_it_multiplies_by_a_matrix_or_a_vector(machine, target, files):
    a, b, x, c = files
    for right in (b, x):
        report = machine.json("matmul", a, right, "-o", c, "--memory-limit", "64KiB")
        expected = np.load(a).astype("float64") @ np.load(right)
        np.testing.assert_array_equal(np.load(c), expected)
        assert (report["target"], report["dtype"]) == (target, "float32")
        assert report["shape"] == list(expected.shape)
        assert report["operations"] == 2 * 170 * expected.size
        assert report["limit"] in {"storage", "link", "arithmetic"}
        assert any("no GPU" in note for note in report["notes"]) == (target == "host")


def test_it_tells_people_the_limit(fake, files):
    a, b, _, c = files
    lines = fake.headrace("matmul", a, b, "--output", c).stdout.splitlines()
    assert lines[0].endswith("c.npy', [150, 130] of float32, on cuda:0 (Fake GPU)")
    assert re.fullmatch("  limit   (storage|link|arithmetic)", lines[2])


def test_what_cannot_work_is_refused(fake, files):
    a, b, _, c = files
    for arguments, status, words in [
        ((a, a, "-o", c), 1, "do not match"),
        ((a, b, "-o", a), 1, "also an input"),
        ((a, b, "-o", c, "--memory-limit", "1k"), 1, "too small for one tile"),
        ((a, b, "-o", c, "--memory-limit", "much"), 2, "much"),
        ((a, b), 2, "--output"),
    ]:
        result = fake.headrace("matmul", *arguments)
        assert (result.returncode, result.stdout) == (status, "")
        assert words in result.stderr
        assert not c.exists()


def test_a_missing_cublas_is_refused_with_the_line_that_installs_it(fake, files, tmp_path):
    a, b, _, c = files
    (tmp_path / "libcuda.so.1").symlink_to(BUILD / "fake/cuda/libcuda.so.1")
    bare = fake.having(LD_LIBRARY_PATH=str(tmp_path), CUDA_HOME=str(tmp_path), LD_DEBUG="files")
    result = bare.headrace("matmul", a, b, "-o", c)
    if re.search("calling init: .*libcublas", result.stderr):
        pytest.skip("this machine has cuBLAS 12")
    assert result.returncode == 1
    assert "`pip install nvidia-cublas-cu12`" in result.stderr
    assert not c.exists()


def test_it_fits_itself_into_a_small_gpu(fake, files):
    a, b, _, c = files
    report = fake.having(HEADRACE_FAKE_MEMORY="100000").json("matmul", a, b, "-o", c)
    assert report["memory_bytes"] < 100000
    np.testing.assert_array_equal(np.load(c), np.load(a) @ np.load(b))


def test_an_integrated_gpu_may_use_the_memory_of_the_page_cache(fake, files):
    a, b, _, c = files
    shared, own = (
        fake.having(HEADRACE_FAKE_INTEGRATED=flag).json("matmul", a, b, "-o", c) for flag in "10"
    )
    assert shared["memory_bytes"] == own["memory_bytes"]


@pytest.mark.parametrize("name", ["weights.bin", "notes.npy"])
def test_it_replaces_no_file_of_another_kind(no_gpu, files, tmp_path, name):
    a, b, _, _ = files
    (tmp_path / name).write_text("precious")
    result = no_gpu.headrace("matmul", a, b, "-o", tmp_path / name)
    assert (result.returncode, (tmp_path / name).read_text()) == (1, "precious")
    assert "not a .npy file" in result.stderr
    (tmp_path / name).write_text("")
    assert no_gpu.json("matmul", a, b, "-o", tmp_path / name)["shape"] == [150, 130]


def test_it_names_a_damaged_input_unless_told_not_to_check(machine, files):
    a, b, _, c = files
    archive = a.with_suffix(".npz")
    np.savez(archive, a=np.load(a))
    assert machine.json("matmul", archive, b, "-o", c)["verified_bytes"] == 150 * 170 * 4
    content = bytearray(archive.read_bytes())
    content[5000] ^= 1
    archive.write_bytes(content)
    result = machine.headrace("matmul", archive, b, "-o", c)
    assert (result.returncode, "'a' is damaged" in result.stderr) == (1, True)
    assert machine.json("matmul", archive, b, "-o", c, "--no-verify")["verified_bytes"] == 0


@pytest.mark.unsanitized
def test_the_example(machine, files):
    a, b, _, c = files
    assert "limited by" in machine.run("examples/multiply_files", a, b, c).stdout
    np.testing.assert_array_equal(np.load(c), np.load(a) @ np.load(b))
