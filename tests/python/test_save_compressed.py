"""Saves with `compress`: their names, what they replace, and what they keep."""

import numpy as np
import pytest
from processes import run_python, running_python

import headrace as hr

WEIGHTS = {
    name: np.random.default_rng(seed).normal(size=(300, 257)).astype(np.float32)
    for seed, name in enumerate("abc")
}
SHARD = WEIGHTS["a"].nbytes


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def names_of(stem, suffix, limit):
    if limit is None:
        return [stem + suffix]
    shards = [f"{stem}-0000{number}-of-00003{suffix}" for number in (1, 2, 3)]
    return [*shards, f"{stem}{suffix}.index.json"]


def assert_holds_weights(path):
    np.testing.assert_equal(dict(hr.load(path, framework="numpy")), WEIGHTS)


@pytest.mark.parametrize(
    ("name", "options", "file"),
    [
        ("run", {"compress": True}, "run/model.hrz"),
        ("run/", {"format": "hrz"}, "run/model.hrz"),
        ("w.hrz", {}, "w.hrz"),
        ("W.HRZ", {"compress": True}, "W.HRZ"),
        ("last.ckpt", {"format": "hrz", "compress": True}, "last.ckpt"),
    ],
)
def test_the_flag_the_suffix_and_the_format_all_compress(folder, name, options, file):
    report = hr.save(WEIGHTS, f"{folder}/{name}", **options)
    assert report.bytes == 3 * SHARD
    assert report.stored_bytes < (folder / file).stat().st_size < 0.9 * report.bytes
    assert_holds_weights(folder / name)


@pytest.mark.parametrize("save", [hr.save, hr.save_async])
@pytest.mark.parametrize(
    ("name", "format"),
    [("w.safetensors", None), ("w.npz", None), ("w.npy", None), ("w.hrz", "safetensors")],
)
def test_a_contradiction_is_refused(folder, save, name, format):
    with pytest.raises(hr.ArgumentError, match="only the format hrz is compressed"):
        save(WEIGHTS, folder / name, format=format, compress=True)
    assert not names_in(folder)


def test_every_way_to_save_gives_the_same_shards(folder):
    options = {"compress": True, "max_shard_size": SHARD, "metadata": {"k": "v"}}
    hr.save(WEIGHTS, folder / "now", **options)
    hr.save_async(WEIGHTS, folder / "later", **options).wait()
    hr.save(iter(WEIGHTS.items()), folder / "each", **options)
    now, later, each = (
        {path.name: path.read_bytes() for path in (folder / way).iterdir()}
        for way in ("now", "later", "each")
    )
    assert sorted(now) == names_of("model", ".hrz", SHARD)
    assert now == later == each
    assert hr.inspect(folder / "now").metadata["k"] == "v"
    assert_holds_weights(folder / "now")


def test_shards_of_two_saves_do_not_load_together(folder):
    hr.save(WEIGHTS, folder / "one", compress=True, max_shard_size=SHARD)
    others = {name: -array for name, array in WEIGHTS.items()}
    hr.save(others, folder / "two", compress=True, max_shard_size=SHARD)
    (folder / "two/model-00002-of-00003.hrz").replace(folder / "one/model-00002-of-00003.hrz")
    with pytest.raises(hr.FormatError, match="shard of another save"):
        hr.load(folder / "one")


def test_a_nested_checkpoint_keeps_its_values_and_ties(folder):
    state = {
        "step": 7,
        "model": {"in": WEIGHTS["a"], "out": WEIGHTS["a"]},
        "none": np.zeros((0, 2)),
    }
    assert hr.save(state, folder, compress=True).bytes == SHARD
    loaded = hr.load(folder, framework="numpy")
    np.testing.assert_equal(dict(loaded), state)
    assert np.shares_memory(loaded["model"]["in"], loaded["model"]["out"])


def test_a_checkpoint_needs_no_tensor(folder):
    assert hr.save({"step": 7}, folder, compress=True).stored_bytes == 0
    assert hr.load(folder) == {"step": 7}


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
@pytest.mark.parametrize("before", [None, SHARD])
@pytest.mark.parametrize("after", [None, SHARD])
@pytest.mark.parametrize(("old", "new"), [(".safetensors", ".hrz"), (".hrz", ".safetensors")])
def test_a_save_to_the_file_of_a_model_replaces_the_other_format(
    folder, stem, before, after, old, new
):
    zeros = {name: np.zeros_like(array) for name, array in WEIGHTS.items()}
    hr.save(zeros, folder / (stem + old), max_shard_size=before)
    for path in folder.iterdir():
        path.chmod(0o600)
    hr.save(WEIGHTS, folder / (stem + new), max_shard_size=after)
    assert names_in(folder) == names_of(stem, new, after)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert_holds_weights(folder)


@pytest.mark.parametrize("compress", [False, True])
def test_a_save_mends_a_folder_that_has_both_formats(folder, compress):
    hr.save({"old": np.zeros(1)}, folder / "run")
    hr.save({"old": np.ones(1)}, folder / "old.hrz")
    (folder / "old.hrz").rename(folder / "run/model.hrz")
    with pytest.raises(hr.ArgumentError, match="both formats"):
        hr.load(folder / "run")
    hr.save(WEIGHTS, folder / "run", compress=compress)
    assert names_in(folder / "run") == ["model.hrz" if compress else "model.safetensors"]


def test_a_file_of_another_stem_replaces_only_itself(folder):
    hr.save(WEIGHTS, folder / "w.safetensors")
    hr.save(WEIGHTS, folder / "w.hrz")
    assert names_in(folder) == ["w.hrz", "w.safetensors"]


@pytest.mark.parametrize(
    ("name", "pickle"),
    [
        ("", "pytorch_model.bin"),
        ("model.hrz", "pytorch_model.bin.index.json"),
        ("diffusion_pytorch_model.hrz", "diffusion_pytorch_model.bin"),
        ("adapter_model.hrz", "adapter_model.bin"),
    ],
)
def test_it_leaves_no_old_pickle_for_other_libraries_to_load(folder, name, pickle):
    (folder / pickle).touch()
    with pytest.raises(hr.ArgumentError, match=f"would load the folder's '{pickle}'"):
        hr.save(WEIGHTS, folder / name, compress=True)
    assert names_in(folder) == [pickle]


def test_a_folder_with_the_compressed_weights_of_diffusers_is_refused(folder):
    file = folder / "diffusion_pytorch_model.hrz"
    hr.save(WEIGHTS, file)
    with pytest.raises(hr.ArgumentError, match=f"Give '{file}' as the path"):
        hr.save(WEIGHTS, folder, compress=True)


def test_it_needs_room_only_for_the_compressed_bytes(folder):
    code = """
        import os, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (6 << 20, 6 << 20))
        tensors = dict(noise=bytearray(os.urandom(5 << 20)), zeros=bytearray(30 << 20))
        print(hr.save(tensors, sys.argv[1], compress=True).bytes >> 20)
    """
    assert run_python(code, folder) == ["35"]


def test_a_tensor_that_changes_during_the_save_gives_a_file_that_loads(folder):
    shared = np.memmap(folder / "shared", np.uint8, "w+", shape=2 << 20)
    changer = """
        import itertools, mmap
        with open(sys.argv[1], "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            print("ready", flush=True)
            for value in itertools.cycle([b"a", b"b", b"c"]):
                memory[:] = value * len(memory)
    """
    with running_python(changer, folder / "shared") as process:
        assert process.stdout.readline()
        for _ in range(10):
            hr.save({"w": shared}, folder / "w.hrz")
            loaded = hr.load(folder / "w.hrz", framework="numpy")["w"]
            assert set(np.flatnonzero(np.bincount(loaded))) <= {0, *b"abc"}
