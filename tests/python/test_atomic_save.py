"""Saves that are killed, fail, or meet readers and other savers."""

import os
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from machine import IS_STRESS
from processes import HEADRACE, run_python, running_python
from references import reference_load

import headrace as hr

NAMES = {f"t{i}" for i in range(6)}

# Each save fills all tensors with one byte. A "folder" goes through every change of layout. Saves
# of "shards" always find their names in use, so each ends with the second commit. Those of
# "formats" make every change between the layouts of the two formats.
SAVER = """
    import itertools
    value = int(sys.argv[2])
    limits = dict(folder=[None, None, 70_000, 70_000, 140_000], shards=[140_000], file=[None])
    limits["formats"] = [None, None, 140_000, 140_000, None, 140_000, 140_000, None, None]
    for count, limit in enumerate(itertools.cycle(limits[sys.argv[3]])):
        tensors = {f"t{i}": bytearray([value % 256]) * 65536 for i in range(6)}
        compress = sys.argv[3] == "formats" and count % 2 == 0
        hr.save(tensors, sys.argv[1], max_shard_size=limit, compress=compress)
        print(value, flush=True)
        value += 2
"""


def value_of(arrays):
    """That of the one save from which they all come."""
    assert arrays.keys() == NAMES
    (value,) = {int(bound) for array in arrays.values() for bound in (array.min(), array.max())}
    return value


@pytest.mark.parametrize("kind", ["folder", "shards", "file"])
@pytest.mark.parametrize("seed", range(2))
def test_a_killed_save_leaves_the_last_model_or_the_next(folder, kind, seed):
    path = folder / "m.safetensors" if kind == "file" else folder
    moments = random.Random(seed)
    for _ in range(167 if IS_STRESS else 4):  # Six cases make 1,002 kills.
        with running_python(SAVER, path, 0, kind) as saver:
            first = saver.stdout.readline()
            time.sleep(moments.uniform(0, 0.03))
            saver.kill()
            last = int([first, *saver.stdout][-1])
        assert saver.returncode == -signal.SIGKILL
        assert value_of(reference_load(path)) in {last % 256, (last + 2) % 256}
        assert value_of(hr.load(path, framework="numpy")) == value_of(reference_load(path))
    if kind != "file":
        hr.save({name: bytearray(1) for name in NAMES}, path, max_shard_size=2)
        shards = sorted(shard.name for shard in path.glob("*.safetensors"))
        assert shards == [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


def test_a_save_that_is_killed_as_it_changes_the_format_leaves_one_model(folder):
    moments = random.Random(0)
    for _ in range(200 if IS_STRESS else 4):
        with running_python(SAVER, folder, 0, "formats") as saver:
            first = saver.stdout.readline()
            time.sleep(moments.uniform(0, 0.1))
            saver.kill()
            last = int([first, *saver.stdout][-1])
        assert value_of(hr.load(folder, framework="numpy")) in {last % 256, (last + 2) % 256}
    hr.save({name: bytearray(1) for name in NAMES}, folder, compress=True)
    assert [path.name for path in folder.iterdir()] == ["model.hrz"]


# Each tensor has several blocks. The saves take every step between a single file and shards.
COMPRESSING_SAVER = """
    import itertools, numpy
    weights = numpy.load(sys.argv[3])
    tensors = {f"t{i}": hr.empty(150_000, "float32", device=sys.argv[2]) for i in range(6)}
    for value, limit in enumerate(itertools.cycle([None, None, 1_200_000, 1_200_000, 1])):
        hr.copy(list(tensors.values()), list(numpy.roll(weights, value)))
        if value % 3:
            hr.save(tensors, sys.argv[1], max_shard_size=limit, compress=True)
        else:
            hr.save_async(tensors, sys.argv[1], max_shard_size=limit, compress=True).wait()
        print(value, flush=True)
"""


@pytest.mark.parametrize("seed", range(10 if IS_STRESS else 1))
def test_a_killed_compressed_save_leaves_the_last_model_or_the_next(folder, tmp_path, device, seed):
    moments, weights = random.Random(seed), np.random.default_rng(seed).normal(size=(6, 150_000))
    np.save(tmp_path / "weights.npy", weights := weights.astype("float32"))
    for _ in range(10 if IS_STRESS else 2):
        with running_python(COMPRESSING_SAVER, folder, device, tmp_path / "weights.npy") as saver:
            first = saver.stdout.readline()
            time.sleep(moments.uniform(0, 0.15))
            saver.kill()
            last = int([first, *saver.stdout][-1])
        assert saver.returncode == -signal.SIGKILL
        loaded = np.stack([it for _, it in sorted(hr.load(folder, framework="numpy").items())])
        assert any(np.array_equal(loaded, np.roll(weights, value)) for value in (last, last + 1))
    hr.save({name: bytearray(1) for name in NAMES}, folder, compress=True)
    assert [path.name for path in folder.iterdir()] == ["model.hrz"]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("lost", ["*-00002-*", "*-00002-* *.json"])
def test_a_model_that_lost_a_shard_does_not_pass_for_none(folder, compress, lost):
    """A trainer starts anew after `FileNotFoundError`, and would save over the other shards."""
    hr.save({name: bytearray(1) for name in NAMES}, folder, max_shard_size=2, compress=compress)
    for pattern in lost.split():
        next(folder.glob(pattern)).unlink()
    with pytest.raises(hr.FormatError, match="is missing"):
        hr.load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "diffusion_pytorch_model.hrz"])
@pytest.mark.parametrize("saves", [1, 2])
def test_a_file_that_lost_its_index_does_not_pass_for_none(folder, name, saves):
    for _ in range(saves):  # The second save's shards have another stem.
        hr.save({name: bytearray(1) for name in NAMES}, folder / name, max_shard_size=2)
    index = folder / f"{name}.index.json"
    index.unlink()
    for path in (folder / name, index):
        with pytest.raises(hr.FormatError, match="their index is missing"):
            hr.load(path)
    assert set(hr.load(folder)) == set(NAMES)
    for path in (folder / "other.safetensors", folder / "missing" / name):
        with pytest.raises(FileNotFoundError):
            hr.load(path)


def test_pytorchs_shards_without_their_index_do_not_pass_for_none(folder):
    (folder / "pytorch_model-00001-of-00002.bin").touch()
    with pytest.raises(hr.FormatError, match="their index is missing"):
        hr.load(folder)


def test_a_broken_link_to_a_model_does_not_pass_for_none(folder):
    (folder / "model.safetensors").symlink_to(folder / "unmounted/model.safetensors")
    with pytest.raises(hr.FormatError, match="a link to a file that is missing"):
        hr.load(folder)


def test_a_first_save_that_is_killed_leaves_no_model_or_the_whole(folder):
    code = """
        tensors = {f"t{i}": bytearray(1) for i in range(300)}
        hr.save(tensors, sys.argv[1], max_shard_size=1)
    """
    for _ in range(20):  # Until a kill comes between the first shard and the last.
        shutil.rmtree(folder / "run", ignore_errors=True)
        with running_python(code, f"{folder}/run/") as saver:
            while saver.poll() is None and not any(folder.glob("run/model-*")):
                pass
            saver.kill()
            saver.wait()
        if len(list(folder.glob("run/model-*"))) < 300:
            break
        assert len(hr.load(folder / "run")) == 300
    with pytest.raises(FileNotFoundError, match="holds no safetensors model"):
        hr.load(folder / "run")
    with pytest.raises(FileNotFoundError):
        hr.load(folder / "run/model.safetensors")
    verified = subprocess.run([HEADRACE, "verify", folder], capture_output=True, timeout=60)
    assert b"its save has not finished" in verified.stdout
    hr.save({"old": bytearray(1)}, folder / "weights.safetensors")
    (folder / "weights.safetensors").rename(folder / "run/weights.safetensors")
    assert list(hr.load(folder / "run")) == ["old"]


def test_a_file_that_is_only_named_like_pytorchs_metadata_is_no_model(folder):
    (folder / ".metadata").write_text("owner: me")
    with pytest.raises(FileNotFoundError):
        hr.load(folder)


@pytest.mark.parametrize("kind", ["folder", "shards", "file", "formats"])
def test_a_reader_sees_whole_models_while_two_savers_race(folder, kind):
    path = folder / "m.safetensors" if kind == "file" else folder
    with running_python(SAVER, path, 0, kind) as even, running_python(SAVER, path, 1, kind) as odd:
        assert even.stdout.readline()
        assert odd.stdout.readline()
        seen = set()
        while len(seen) < 30:
            seen.add(value_of(hr.load(path, framework="numpy")))
            assert (even.poll(), odd.poll()) == (None, None)


@pytest.mark.parametrize("limit", [None, 1, 3])
def test_shards_without_an_index_are_replaced_like_any_model(folder, limit):
    hr.save({name: bytearray([7]) for name in NAMES}, folder / "old", max_shard_size=3)
    (folder / "old/model.safetensors.index.json").unlink()
    for path in (folder / "old", folder / "new"):
        hr.save({name: bytearray([8]) for name in NAMES}, path, max_shard_size=limit)
    assert value_of(reference_load(folder / "old")) == 8
    assert sorted(os.listdir(folder / "old")) == sorted(os.listdir(folder / "new"))  # noqa: PTH208


def test_savers_in_threads_leave_one_model_and_nothing_else(folder):
    def save(value):
        tensors = {name: bytearray([value]) * 1000 for name in NAMES}
        hr.save(tensors, folder, max_shard_size=[None, 1000, 3000][value % 3])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(24)))
    assert len(list(folder.iterdir())) == [1, 7, 3][value_of(reference_load(folder)) % 3]


@pytest.mark.parametrize("before", [None, 1])
@pytest.mark.parametrize("after", [None, 1])
@pytest.mark.parametrize("compress", [False, True])
def test_a_save_that_runs_out_of_space_leaves_the_previous_model(folder, before, after, compress):
    hr.save({name: bytearray([7]) for name in NAMES}, folder, max_shard_size=before)
    files = set(folder.iterdir())
    code = f"""
        import errno, os, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            tensors = dict(a=bytearray(1), b=bytearray(os.urandom(5 << 20)))
            hr.save(tensors, sys.argv[1], max_shard_size={after}, compress={compress})
        except hr.NoSpaceError as error:
            print(errno.errorcode[error.errno])
    """
    assert run_python(code, folder) == ["EFBIG"]
    assert set(folder.iterdir()) == files
    assert value_of(reference_load(folder)) == 7
