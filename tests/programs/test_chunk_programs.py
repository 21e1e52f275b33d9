import numpy as np
import pytest
from conftest import BUILD


def test_convert_array(machine, target, tmp_path):
    array = np.asfortranarray(np.arange(6000, dtype=">f8").reshape(200, 30))
    np.save(tmp_path / "in.npy", array)
    result = machine.run("examples/convert_array", tmp_path / "in.npy", tmp_path / "out.npy")
    assert result.stdout == f"wrote 24000 bytes from {target}\n", result.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), array.astype("f4"), strict=True)


def test_shuffled_batches(machine, crc32c, tmp_path):
    array = np.arange(30.0).reshape(10, 3)
    for number, part in enumerate(np.split(array, 2)):
        np.save(tmp_path / f"{number}.npy", part)
    result = machine.run("examples/shuffled_batches", tmp_path / "*.npy", "4")
    seen = []
    for line in result.stdout.splitlines():
        rows, _, checksum = line.removeprefix("rows").partition(": CRC-32C")
        seen += (rows := list(map(int, rows.split())))
        assert int(checksum, 16) == crc32c(array[rows].tobytes())
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)), result.stderr
    assert seen[:10] != seen[10:]


@pytest.mark.parametrize("machine", ["real"], indirect=True)
def test_thrust_scan(machine, tmp_path):
    if not (BUILD / "examples/thrust_scan").exists():
        pytest.skip("there is no CUDA toolkit")
    result = machine.run("examples/thrust_scan", tmp_path)
    assert result.returncode == 0, result.stderr
    numbers = np.load(tmp_path / "numbers.npy")
    assert f"the sum, {numbers.sum()}," in result.stdout
    assert np.array_equal(np.load(tmp_path / "prefix_sums.npy"), numbers.cumsum() - numbers)
