"""`headrace convert` and `headrace diff`, checked against NumPy and the safetensors library."""

import fcntl
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import termios
import time

import ml_dtypes
import numpy as np
import pytest
from conftest import BUILD
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

BATCH = 32 << 20  # A larger tensor is read in pieces.
WEIGHTS = {
    "embed": np.random.default_rng(1).standard_normal((300, 64), np.float32),
    "mask": np.array([True, False, True]),
    "ids": np.arange(5),
    "empty": np.zeros((0, 3), np.float32),
    "scale": np.array(0.1, np.float32),
}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file(WEIGHTS, folder / "model.safetensors", {"format": "pt", "author": "me"})
    (folder / "config.json").write_text("{}")
    return folder


def contents(folder):
    paths = folder.rglob("*")
    return {str(it.relative_to(folder)): it.is_file() and it.read_bytes() for it in paths}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def files_in(folder):
    return {name for name, content in contents(folder).items() if content is not False}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert found[name].dtype == array.dtype, name
        assert np.array_equal(found[name], array), name


def differences(machine, *arguments):
    result = machine.headrace("diff", *arguments, "--json")
    document = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0 if document["equal"] else 1, "")
    return {item.pop("name"): item for item in document["differences"]}


def test_shards_are_cast_and_have_checksums(no_gpu, model, tmp_path):
    out = tmp_path / "new/out"
    report = no_gpu.json("convert", model, out, "--dtype", "float16", "--max-shard-size", "1k")
    assert (report["tensors"], report["copied"]) == (5, ["config.json"])
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert report["weight_files"] == len(set(index["weight_map"].values())) > 1
    found = {name: load_file(out / file)[name] for name, file in index["weight_map"].items()}
    halves = {name: WEIGHTS[name].astype(np.float16) for name in ("embed", "empty")}
    assert_same(found, WEIGHTS | halves)
    assert index["metadata"]["total_size"] == sum(it.nbytes for it in found.values())
    with safe_open(out / index["weight_map"]["embed"], "np") as file:
        assert file.metadata()["author"] == "me"
    assert no_gpu.json("verify", out)["passed"] == 5
    assert names_in(out.parent) == ["out"]


def test_other_files_are_copied_through_links_and_old_weights_are_not(no_gpu, model, tmp_path):
    old = ["pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "a.gguf", ".git/x"]
    old += ["model.fp16.safetensors", "original/consolidated.00.pth"]
    kept = ["tokenizer.model", "training_args.bin", ".gitattributes", "original/params.json"]
    for name in old + kept:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/vocab").write_text("words")
    links = {"vocab.txt": "../blobs/vocab", "more": "../blobs", "up": "..", "self": "self"}
    for name, target in links.items():
        (model / name).symlink_to(target)
    os.mkfifo(model / "pipe")
    report = no_gpu.json("convert", model, tmp_path / "out")
    copied = {*kept, "config.json", "vocab.txt", "more/vocab"}
    assert files_in(tmp_path / "out") == copied | {"model.safetensors"}
    assert set(report["skipped"]) == {*old, ".git", "up", "self", "pipe"} - {".git/x"}
    assert not (tmp_path / "out/vocab.txt").is_symlink()
    assert (tmp_path / "out/vocab.txt").read_text() == "words"


def test_a_pipeline_keeps_its_folders_and_the_names_of_its_weights(no_gpu, tmp_path):
    source, out = tmp_path / "pipeline", tmp_path / "out"
    weights = {"unet/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"}
    others = {"model_index.json", "unet/config.json", "scheduler/scheduler_config.json"}
    for name in weights | others:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(WEIGHTS, source / name) if name in weights else (source / name).write_text("{}")
    no_gpu.json("convert", source, out)
    assert files_in(out) == weights | others
    assert differences(no_gpu, source, out) == {}
    save_file(WEIGHTS | {"ids": np.zeros(5, int)}, out / "text_encoder/model.safetensors")
    assert list(differences(no_gpu, source, out)) == ["text_encoder/ids"]


def test_tensors_of_mixed_types_and_sizes_keep_their_bytes(no_gpu, tmp_path):
    """The file has the widest types first, and batches are cut at its blocks."""

    random = np.random.default_rng(3)
    sizes = [(BATCH - 70_000, "u1"), (3, "u8"), (0, "u2"), (40_001, "u2"), (5, "u1"), (9_999, "u8")]
    arrays = {f"t{i}": random.integers(0, 256, n, type) for i, (n, type) in enumerate(sizes)}
    np.savez(tmp_path / "in.npz", **arrays)
    no_gpu.json("convert", tmp_path / "in.npz", tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), arrays)
    assert no_gpu.json("verify", tmp_path / "out.safetensors")["passed"] == len(arrays)


def test_an_empty_mount_point_is_filled_and_not_replaced(no_gpu, model, tmp_path):
    for name in ("volume", "out"):
        (tmp_path / name).mkdir()
    unshare = [shutil.which("unshare") or "/bin/false", "--map-root-user", "--mount"]
    mounted = [*unshare, "sh", "-c", 'mount --bind volume out && exec "$@"', "sh"]
    if no_gpu.run(*mounted, "true", cwd=tmp_path).returncode != 0:
        pytest.skip("a process cannot have mounts of its own here")
    (model / "config.json").unlink()  # Only weights can go into a folder that stays.
    result = no_gpu.run(*mounted, BUILD / "bin/headrace", "convert", model, "out", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert load_file(tmp_path / "volume/model.safetensors").keys() == WEIGHTS.keys()


def test_a_folder_with_files_gets_only_new_weights(no_gpu, model, tmp_path):
    out = tmp_path / "out"
    no_gpu.json("convert", model, out, "--max-shard-size", "1k")
    (out / "notes.txt").write_text("mine")
    no_gpu.json("convert", model, out)
    assert files_in(out) == {"config.json", "notes.txt", "model.safetensors"}
    (out / "config.json").write_text("[]")
    before = contents(out)
    result = no_gpu.headrace("convert", model, out, "--dtype", "float16")
    assert result.returncode == 1
    assert "'config.json'" in result.stderr
    assert contents(out) == before


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("model model", 1, "would replace the input"),
        ("model alias/model.safetensors", 1, "would replace the input"),
        ("link.safetensors model", 1, "would replace the input"),
        ("model model/config.json", 1, "neither a folder"),
        ("model out.npz", 1, "neither a folder"),
        ("model out.safetensors --max-shard-size 1k", 1, "that of one file"),
        ("model dangling/", 1, "leads nowhere"),
        ("model dangling/below", 1, "leads nowhere"),
        ("model out --prefix nothing", 1, "'nothing"),
        ("big.npy out --dtype float16", 1, "float16 cannot hold"),
        ("model out --dtype bool", 2, "--dtype"),
        ("model out --max-shard-size 0", 2, "--max-shard-size"),
    ],
)
def test_a_refusal_changes_nothing(no_gpu, model, tmp_path, arguments, status, words):
    (tmp_path / "alias").symlink_to("model")
    (tmp_path / "dangling").symlink_to("nothing")
    (tmp_path / "link.safetensors").symlink_to("model/model.safetensors")
    np.save(tmp_path / "big.npy", [1e9])
    before = contents(tmp_path)
    result = no_gpu.headrace("convert", *arguments.split(), cwd=tmp_path)
    assert result.returncode == status
    assert words in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("large", ["embed", "config.json"])
def test_a_write_that_does_not_fit_leaves_nothing(no_gpu, model, tmp_path, large):
    size = 50_000 if large == "embed" else 100_000
    (model / "config.json").write_bytes(bytes(size + 1))
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))  # noqa: E731
    result = no_gpu.headrace("convert", model, tmp_path / "out", "--json", preexec_fn=limit)
    assert json.loads(result.stdout)["error"]["code"] == "no_space"
    assert names_in(tmp_path) == ["model"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_output_and_the_next_run_no_leftovers(no_gpu, model, tmp_path, number):
    """Progress goes to a terminal whose output is suspended, so the command cannot finish."""

    master, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TCXONC, termios.TCOOFF)
    command = [BUILD / "bin/headrace", "convert", model, tmp_path / "out"]
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    process = subprocess.Popen(command, stderr=terminal, env=no_gpu.environment, preexec_fn=default)
    while not any(tmp_path.glob(".headrace-*/*/new")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(number)
    assert process.wait() == -number
    os.close(master)
    os.close(terminal)
    assert not (tmp_path / "out").exists()
    assert number == signal.SIGKILL or names_in(tmp_path) == ["model"]
    no_gpu.json("convert", model, tmp_path / "out")
    assert names_in(tmp_path) == ["model", "out"]


@pytest.mark.parametrize("form", ["plain", "fortran", "compressed"])
def test_a_tensor_larger_than_a_batch_is_converted_and_checked(no_gpu, tmp_path, form):
    # In the first form even one index of the first axis is larger than a batch.
    shape = (1, 2, BATCH // 16 + 3) if form == "plain" else (BATCH // 8192 + 3, 1024)
    array = (np.arange(np.prod(shape)) % 251).reshape(shape)
    source, out = tmp_path / "in.npz", tmp_path / "out.safetensors"
    write = np.savez_compressed if form == "compressed" else np.savez
    write(source, before=WEIGHTS["ids"], x=np.asfortranarray(array) if form == "fortran" else array)
    no_gpu.json("convert", source, out, *(["--dtype", "uint8"] if form == "compressed" else []))
    assert np.array_equal(load_file(out)["x"], array)
    assert no_gpu.json("verify", out)["passed"] == 2
    if form != "compressed":
        with source.open("r+b") as file:
            file.seek(BATCH // 2)
            file.write(b"damage")
        result = no_gpu.headrace("convert", source, tmp_path / "damaged")
        assert result.returncode == 1
        assert "'x' is damaged" in result.stderr
        assert not (tmp_path / "damaged").exists()


def test_diff_counts_across_the_pieces_of_a_large_tensor(no_gpu, tmp_path):
    array = np.zeros(BATCH // 8 + 5)
    np.save(tmp_path / "x.npy", array)
    array[[0, BATCH // 8 - 1, -1]] = 1, -7, 2
    save_file({"x": array}, tmp_path / "b.safetensors")
    found = differences(no_gpu, tmp_path / "x.npy", tmp_path / "b.safetensors")["x"]
    assert (found["count"], found["largest"]) == (3, 7)


def test_diff_compares_by_value(no_gpu, tmp_path):
    nan, inf, top = np.nan, np.inf, 2**63 - 1
    cases = {  # Both sides, and then the count, the NaNs and the largest difference.
        "same": (np.array([nan, 0.0, inf]), np.array([-nan, -0.0, inf]), None),
        "nan": (np.array([nan, 1, 5]), np.array([1, 1.5, 5]), (2, 1, 0.5)),
        "infinite": (np.array([inf]), np.array([-inf]), (1, 0, "inf")),
        "close": (np.array([top]), np.array([top - 1]), (1, 0, 1)),
        "far": (np.array([top]), np.array([-top - 1]), (1, 0, 2**64 - 1)),
        "signs": (np.array([2**64 - 2], np.uint64), np.array([-1]), (1, 0, 2**64 - 1)),
        "rounded": (np.array([2**53 + 1]), np.array([2.0**53]), (1, 0, 1)),
        "type": (np.ones(2, np.float32), np.ones(2, ml_dtypes.bfloat16), (0, 0, None)),
        "complex": (np.complex64([1, 3 + 4j]), np.complex64([1, 0]), (1, 0, 5)),
        "shape": (np.ones((2, 3)), np.ones((3, 2)), (None, None, None)),
    }
    paths = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    for side, path in enumerate(paths):
        tensors = {name: case[side] for name, case in cases.items()}
        save_file(tensors | {f"only{side}": np.ones(1)}, path)
    found = differences(no_gpu, *paths)
    assert found.pop("only0")["b"] is None
    assert found.pop("only1")["a"] is None
    assert {name: (it["count"], it["nans"], it["largest"]) for name, it in found.items()} == {
        name: case[2] for name, case in cases.items() if case[2]
    }
    lines = [" ".join(it.split()) for it in no_gpu.headrace("diff", *paths).stdout.splitlines()]
    assert "nan 2 of 3 differ, by at most 0.5; 1 NaN on one side" in lines
    assert "shape [2, 3] in A, [3, 2] in B" in lines
    assert lines[-1] == "Differences in 11 of 12 tensors"


def test_diff_decodes_packed_floats_and_compares_strings(no_gpu, tmp_path):
    header = json.dumps({"x": {"dtype": "F4", "shape": [16], "data_offsets": [0, 8]}}).encode()
    codes = np.arange(16, dtype=np.uint8)
    packed = (codes[::2] | codes[1::2] << 4).tobytes()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + packed)
    np.save(tmp_path / "x.npy", codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    assert differences(no_gpu, tmp_path / "a.safetensors", tmp_path / "x.npy")["x"]["count"] == 0
    np.savez(tmp_path / "a.npz", words=["one", "two", "six"])
    np.savez(tmp_path / "b.npz", words=["one", "ten", "six"])
    assert differences(no_gpu, tmp_path / "a.npz", tmp_path / "b.npz")["words"]["count"] == 1


def test_diff_compares_metadata_and_never_passes_over_an_object_array(no_gpu, tmp_path):
    a, b = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    save_file(WEIGHTS, a, {"step": "1", "format": "pt"})
    save_file(WEIGHTS, b, {"step": "2"})
    result = no_gpu.headrace("diff", a, b)
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        '__metadata__.step  "1" in A, "2" in B',
        "Differences in 0 of 5 tensors, and in 1 other value",
    ]
    for name in "ab":
        np.savez(tmp_path / name, x=np.ones(1), notes=np.array([name], object))
    result = no_gpu.headrace("diff", tmp_path / "a.npz", tmp_path / "b.npz")
    assert result.returncode == 2
    assert "'notes'" in result.stderr


def test_a_prefix_is_stripped_and_trouble_has_the_status_2(no_gpu, tmp_path):
    source, out = tmp_path / "run.safetensors", tmp_path / "out.safetensors"
    save_file({f"model.{name}": it for name, it in WEIGHTS.items()} | {"lr": np.ones(1)}, source)
    no_gpu.json("convert", source, out, "--prefix", "model")
    assert_same(load_file(out), WEIGHTS)
    assert differences(no_gpu, source, out, "--prefix", "model.") == {}
    assert no_gpu.headrace("diff", source, out, "--prefix", "nothing").returncode == 2
    assert no_gpu.headrace("diff", source, tmp_path / "missing").returncode == 2
