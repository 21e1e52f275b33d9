import re
import subprocess
import sys

from conftest import ROOT


def checksums(result):
    assert result.returncode == 0, result.stderr
    return [int(digits, 16) for digits in re.findall(r"CRC-32C (\w+)", result.stdout)]


def test_read_file(machine, data, crc32c):
    assert checksums(machine.run("examples/read_file", data)) == [crc32c(data.read_bytes())]


def test_gather_rows(machine, data, crc32c):
    rows = b"".join(data.read_bytes()[row * 512 :][:512] for row in (9, 0, 9))
    assert checksums(machine.run("examples/gather_rows", data, "9", "0", "9")) == [crc32c(rows)]


def test_overlap_on_streams(machine, data, crc32c):
    content = data.read_bytes() * 7
    data.write_bytes(content)
    parts = [crc32c(content[at : at + (4 << 20)]) for at in range(0, len(content), 4 << 20)]
    assert checksums(machine.run("examples/overlap_on_streams", data)) == parts


def test_first_gds_program(machine, tmp_path):
    assert machine.run("examples/first_gds_program", tmp_path / "out").returncode == 0
    assert (tmp_path / "out").read_bytes() == bytes(0x2000) + b"\xab" * (16 << 20)


def test_the_layering_check_catches_an_include_that_points_up(tmp_path):
    (tmp_path / "src/base").mkdir(parents=True)
    (tmp_path / "src/base/low.cpp").write_text("#include <headrace/file.hpp>\n")
    command = [sys.executable, ROOT / "scripts/check_layers.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "low.cpp includes headrace/file.hpp" in result.stderr
