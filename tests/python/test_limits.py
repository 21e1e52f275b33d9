"""Too little memory, descriptors, locked memory, CPUs or disk. HEADRACE_STRESS=1 tries more."""

import subprocess
import sys
from pathlib import Path

import pytest
from machine import IS_STRESS, MIB

JOBS = 9


def refusals(folder, device, limit, amount):
    """The errors under the limit. Without it, the same engine must do every job."""
    command = [sys.executable, Path(__file__).with_name("under_limit.py")]
    result = subprocess.run(
        [*command, folder, device, limit, str(amount)], capture_output=True, text=True, timeout=80
    )
    assert (result.returncode, result.stderr) == (0, ""), f"with {amount} to spare"
    lines = [line.split(maxsplit=2) for line in result.stdout.splitlines()]
    assert [outcome for when, _, outcome in lines if when != "limited"] == ["right"] * JOBS
    assert "WRONG" not in result.stdout
    return [outcome for _, _, outcome in lines if outcome != "right"]


def test_too_few_descriptors_are_named(tmp_path, device):
    amounts = range(40) if IS_STRESS else (0, 1, 3, 6)
    errors = [error for spare in amounts for error in refusals(tmp_path, device, "NOFILE", spare)]
    assert errors
    assert [error for error in errors if "open files" not in error] == []


def test_too_little_memory_is_a_memory_error(tmp_path):
    amounts = range(0, 200 * MIB, 3 * MIB // 2) if IS_STRESS else (0, 9 * MIB, 27 * MIB, 72 * MIB)
    errors = [error for spare in amounts for error in refusals(tmp_path, "cpu", "AS", spare)]
    assert errors
    assert [error for error in errors if "MemoryError" not in error] == []


@pytest.mark.parametrize(("limit", "amount"), [("MEMLOCK", 0), ("CPUS", 1), ("NOFILE", 64)])
def test_all_works_with_little(tmp_path, device, limit, amount):
    assert refusals(tmp_path, device, limit, amount) == []


FILL_THE_DISK = """
import os, sys
from pathlib import Path
import headrace as hr

folder, device = Path(sys.argv[1]), sys.argv[2]
small, large = (hr.to_device(os.urandom(size), device) for size in (1 << 20, 8 << 20))

def append():
    with hr.Writer(folder / "array.npy") as out:
        out.append(large)

def replace():
    with hr.File(folder / "array.npy", "replace") as file:
        file.write(large)

hr.save({"w": small}, folder / "model")
hr.save(small, folder / "array.npy")
before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
for fill in (
    lambda: hr.save({"w": large}, folder / "model"),
    lambda: hr.save({"v": small, "w": large}, folder / "model", max_shard_size=1),
    lambda: hr.save_async({"w": large}, folder / "model").wait(),
    lambda: hr.save({"w": large}, folder / "model", compress=True),
    lambda: hr.save({"v": small, "w": large}, folder / "model", max_shard_size=1, compress=True),
    lambda: hr.save(large, folder / "array.npy"),
    append,
    replace,
):
    try:
        fill()
    except hr.NoSpaceError:
        print(before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()})
"""


def test_a_full_disk_leaves_each_file_as_it_was(tmp_path, device):
    mount = ["sh", "-c", 'mount -t tmpfs -o size=6m tmpfs "$0" && exec "$@"', tmp_path]
    on_small_disk = ["env", "unshare", "--map-root-user", "--mount", *mount]
    if subprocess.run([*on_small_disk, "true"], capture_output=True).returncode != 0:
        pytest.skip("a process cannot have mounts of its own here")
    command = [*on_small_disk, sys.executable, "-c", FILL_THE_DISK, tmp_path, device]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["True"] * 8
