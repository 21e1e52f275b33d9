import numpy as np
import pytest
from conftest import BUILD


def test_convert_array(machine, target, tmp_path):
    array = np.asfortranarray(np.arange(6000, dtype=">f8").reshape(200, 30))
    np.save(tmp_path / "in.npy", array)
    result = machine.run("examples/convert_array", tmp_path / "in.npy", tmp_path / "out.npy")
    assert result.stdout == f"wrote 24000 bytes from {target}\n", result.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), array.astype("f4"), strict=True)


@pytest.mark.parametrize("machine", ["real"], indirect=True)
def test_thrust_scan(machine, tmp_path):
    if not (BUILD / "examples/thrust_scan").exists():
        pytest.skip("there is no CUDA toolkit")
    result = machine.run("examples/thrust_scan", tmp_path)
    assert result.returncode == 0, result.stderr
    numbers = np.load(tmp_path / "numbers.npy")
    assert f"the sum, {numbers.sum()}," in result.stdout
    assert np.array_equal(np.load(tmp_path / "prefix_sums.npy"), numbers.cumsum() - numbers)
