import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from conftest import ROOT
from safetensors.numpy import save_file

WEIGHTS = {
    "embed": np.random.default_rng(1).standard_normal((300, 64), np.float32),
    "ids": np.arange(5),
}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for name, array in WEIGHTS.items():
        save_file({name: array}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {"weight_map": {name: f"{name}.safetensors" for name in WEIGHTS}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def test_load_takes_a_folder_and_moves_only_the_tensors(machine, target, model, crc32c):
    content = b"".join(array.tobytes() for array in WEIGHTS.values())
    report = machine.json("load", model, "--checksum")
    assert (report["bytes"], report["tensors"], report["target"]) == (len(content), 2, target)
    assert report["crc32c"] == f"{crc32c(content):08x}"


def test_raw_takes_a_models_file_as_bytes(no_gpu, model):
    path = model / "ids.safetensors"
    assert no_gpu.json("load", path)["bytes"] == 40
    assert no_gpu.json("load", path, "--raw")["bytes"] == path.stat().st_size
    assert no_gpu.headrace("load", path, "--size", "8").returncode == 2


def test_load_knows_a_format_by_its_content(no_gpu, model, tmp_path):
    renamed = (model / "ids.safetensors").rename(tmp_path / "blob")
    assert no_gpu.json("load", renamed)["bytes"] == 40
    (tmp_path / "x.gguf").write_bytes(b"GGUF\3" + bytes(19))
    for arguments, words in [([tmp_path / "x.gguf"], "GGUF"), ([renamed, "--size", "8"], "model")]:
        result = no_gpu.headrace("load", *arguments)
        assert (result.returncode, result.stdout) == (1, "")
        assert re.search(f"it is a {words}.*--raw", result.stderr)
    assert no_gpu.json("load", tmp_path / "x.gguf", "--raw")["bytes"] == 24


@pytest.mark.parametrize("command", ["load", "inspect"])
def test_an_index_entry_with_no_tensor_is_a_warning(no_gpu, model, command):
    save_file({}, model / "ids.safetensors")
    result = no_gpu.headrace(command, model, "--json")
    assert (result.returncode, json.loads(result.stdout)["bytes"]) == (0, WEIGHTS["embed"].nbytes)
    assert re.match("headrace: warning: .* loads without 'ids'", result.stderr)


def test_load_names_a_damaged_array_unless_told_not_to_check(machine, tmp_path):
    path = tmp_path / "arrays.npz"
    np.savez(path, **WEIGHTS)
    assert machine.json("load", path)["verified_bytes"] == 300 * 64 * 4 + 40
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    path.write_bytes(content)
    result = machine.headrace("load", path, "--json")
    assert (result.returncode, json.loads(result.stdout)["error"]["code"]) == (1, "bad_checksum")
    assert "'embed'" in result.stderr
    assert machine.json("load", path, "--no-verify")["verified_bytes"] == 0


def test_inspect_lists_tensors_and_where_their_bytes_lie(no_gpu, model):
    listing = no_gpu.json("inspect", model)
    assert (listing["format"], listing["metadata"]) == ("safetensors", {"format": "pt"})
    assert [tensor["name"] for tensor in listing["tensors"]] == list(WEIGHTS)
    for tensor in listing["tensors"]:
        values = np.fromfile(tensor["file"], tensor["dtype"], offset=tensor["offset"])
        np.testing.assert_array_equal(values.reshape(tensor["shape"]), WEIGHTS[tensor["name"]])
    assert re.search(
        r"embed +float32 +\[300, 64\] +76.8 kB", no_gpu.headrace("inspect", model).stdout
    )


def test_a_pytorch_file_is_listed_and_loaded_without_pytorch(machine):
    """tests/fuzz/pytorch/make.py wrote these files."""
    folder = Path(__file__).parents[1] / "fuzz/pytorch"
    listing = machine.json("inspect", folder / "tensors-legacy.pt")
    assert (listing["format"], listing["metadata"]) == ("pytorch", {})
    assert listing["ties"] == {"views.1": "views.0"}
    shapes = {tensor["name"]: tensor["shape"] for tensor in listing["tensors"]}
    assert (shapes["state.weight"], shapes["views.2"]) == ([2, 2], [4, 2, 3])
    assert machine.json("load", folder / "tensors-2.pt")["verified_bytes"] > 0
    assert (
        "torch.nn.modules.activation.ReLU"
        in machine.headrace("inspect", folder / "values-4.pt").stdout
    )


def test_inspect_lists_the_ties_of_a_checkpoint(no_gpu, tmp_path):
    checkpoint = '{"version":1,"structure":null,"ties":{"head":"embed","lost":"dropped"}}'
    file = tmp_path / "m.safetensors"
    save_file({"embed": np.zeros(1)}, file, {"headrace.checkpoint": checkpoint})
    assert no_gpu.json("inspect", file)["ties"] == {"head": "embed"}
    assert re.search(r"head +tied to embed", no_gpu.headrace("inspect", file).stdout)


def test_inspect_keeps_a_files_text_from_driving_the_terminal(no_gpu, tmp_path):
    save_file({"\x1b[2J{}": np.zeros(1)}, tmp_path / "m.safetensors", {"a\n": "\x07"})
    shown = no_gpu.headrace("inspect", tmp_path / "m.safetensors").stdout
    assert r"\x1b[2J{}" in shown
    assert r"a\x0a = '\x07'" in shown


def test_a_pointer_in_a_models_place_is_explained(no_gpu, tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    for command in ("inspect", "load"):
        result = no_gpu.headrace(command, tmp_path)
        assert (result.returncode, result.stdout) == (1, "")
        assert "git lfs pull" in result.stderr


@pytest.mark.unsanitized
def test_the_example_loads_a_ranks_share(machine, model, crc32c):
    result = machine.run("examples/load_tensors", model, "1", "4")
    share = WEIGHTS["embed"][:, 16:32]
    assert result.stdout.splitlines() == [
        f"read {share.nbytes + 40} bytes",
        f"{crc32c(share.astype(ml_dtypes.bfloat16).tobytes()):08x} embed",
        f"{crc32c(WEIGHTS['ids'].tobytes()):08x} ids",
    ]


def test_the_package_and_the_library_agree_on_the_version_and_on_nvidias_pins(no_gpu):
    project = (ROOT / "pyproject.toml").read_text()
    version = no_gpu.headrace("--version").stdout.split()[1]
    assert f'\nversion = "{version}"\n' in project
    pins = re.compile(r"nvidia-[\w-]+==[\d.]+")
    of_the_scripts = pins.findall((ROOT / "scripts/requirements/nvidia.txt").read_text())
    only_for_kernels = ("nvidia-cuda-nvcc", "nvidia-cuda-cccl")
    assert pins.findall(project) == [
        pin for pin in of_the_scripts if not pin.startswith(only_for_kernels)
    ]
