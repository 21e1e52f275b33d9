"""`headrace convert --compress` and `--decompress`, and the other commands on .hrz files."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from test_convert import BATCH, assert_same, contents, differences, files_in, names_in

RANDOM = np.random.default_rng(2)
WEIGHTS = {
    "embed": RANDOM.standard_normal((600, 257), np.float32).astype(ml_dtypes.bfloat16),
    "noise": RANDOM.integers(0, 256, 1001, np.uint8),
    "empty": np.zeros((0, 3), np.float32),
    "scale": np.array(0.1, np.float32),
}

# No writer that we know has this white space, padding or order, and the format allows them all.
ODD_HEADER = (
    b'{ "b": {"shape": [3], "dtype": "U8", "data_offsets": [4, 7], "extra": 1},\n'
    b' "__metadata__": {"z": "\\u00e9"}, "a": {"dtype":"F32","shape":[],"data_offsets":[0,4]}}   '
)
ODD_FILE = len(ODD_HEADER).to_bytes(8, "little") + ODD_HEADER + b"\xff\xff\xff\x7fabc"


def write_shards(folder, stem, variant=""):
    folder.mkdir(parents=True, exist_ok=True)
    shards = {
        name: f"{stem}{variant}-{number:05}-of-{len(WEIGHTS):05}.safetensors"
        for number, name in enumerate(WEIGHTS, 1)
    }
    for name, shard in shards.items():
        save_file({name: WEIGHTS[name]}, folder / shard)
    index = json.dumps({"weight_map": shards, "metadata": {"mine": 1}}, indent=3)
    (folder / f"{stem}.safetensors.index{variant}.json").write_text(index)


@pytest.fixture
def plain(tmp_path):
    write_shards(tmp_path / "plain", "model")
    (tmp_path / "plain/config.json").write_text("{}")
    return tmp_path / "plain"


def test_a_pipeline_comes_back_byte_for_byte(no_gpu, tmp_path):
    source, small, back = (tmp_path / name for name in ("source", "small", "back"))
    write_shards(source / "text_encoder", "model")
    write_shards(source / "unet", "diffusion_pytorch_model", ".fp16")
    save_file(WEIGHTS, source / "unet/diffusion_pytorch_model.safetensors")
    (source / "logs/none").mkdir(parents=True)
    (source / ".git").mkdir()
    kept = ["model_index.json", "unet/diffusion_pytorch_model.bin", ".git/a", "._x.safetensors"]
    for name in kept:
        (source / name).write_text(name)
    (source / "odd.safetensors").write_bytes(ODD_FILE)
    (source / "odd.safetensors").chmod(0o600)

    report = no_gpu.json("convert", source, small, "--compress")
    assert (report["byte_for_byte"], report["weight_files"], report["notes"]) == (True, 10, [])
    renamed = {name.replace(".safetensors", ".hrz") for name in files_in(source) - {*kept}}
    assert files_in(small) == renamed | {*kept}
    assert report["stored_bytes"] < 0.7 * report["bytes"]
    assert differences(no_gpu, source, small) == {}
    assert no_gpu.json("convert", small, back, "--decompress")["byte_for_byte"]
    assert contents(back) == contents(source)
    assert (back / "odd.safetensors").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("content", [ODD_FILE, (2).to_bytes(8, "little") + b"{}"], ids=len)
def test_a_file_of_any_name_comes_back_byte_for_byte(no_gpu, tmp_path, content):
    source, small, back = (tmp_path / name for name in ("a.ckpt", "a.hrz", "a.safetensors"))
    source.write_bytes(content)
    assert "--decompress restores" in no_gpu.headrace("convert", source, small).stdout
    assert no_gpu.json("convert", small, back, "--decompress")["byte_for_byte"]
    assert back.read_bytes() == content


def test_a_model_at_a_url_is_compressed_and_restored(no_gpu, web, plain, tmp_path):
    machine = no_gpu.having(no_proxy="*")
    for name, content in contents(plain).items():
        web.put(f"plain/{name}", content)
    report = machine.json("convert", f"{web.origin}/plain/", tmp_path / "small", "--compress")
    assert not report["byte_for_byte"]
    assert "only the weights" in report["notes"][0]
    assert (
        "only the weights"
        in machine.headrace("convert", f"{web.origin}/plain", tmp_path / "a").stdout
    )
    for name, content in contents(tmp_path / "small").items():
        web.put(f"small/{name}", content)
    index = f"{web.origin}/small/model.hrz.index.json"
    assert machine.json("convert", index, tmp_path / "back", "--decompress")["byte_for_byte"]
    assert contents(tmp_path / "back") | {"config.json": b"{}"} == contents(plain)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("arrays.npz out", "of the format npz"),
        ("plain out --dtype float32", "--dtype"),
        ("plain out --max-shard-size 1k", "--max-shard-size"),
        ("nested.safetensors out --prefix model", "--prefix"),
        ("plain out.hrz", "several files"),
        ("mixed out", "'b.hrz' was compressed already"),
        ("piped out", "skipped"),
    ],
)
def test_it_says_when_the_input_cannot_be_restored(no_gpu, plain, tmp_path, arguments, reason):
    np.savez(tmp_path / "arrays.npz", x=np.arange(5))
    for name in ("nested.safetensors", "mixed/a.safetensors", "piped/a.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save_file({"model.x": np.arange(5)}, tmp_path / name)
    (tmp_path / "mixed/b.hrz").touch()
    os.mkfifo(tmp_path / "piped/pipe")
    result = no_gpu.headrace("convert", *arguments.split(), "--compress", "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert not report["byte_for_byte"]
    assert "cannot restore" in report["notes"][-1]
    assert reason in report["notes"][-1]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("plain plain --compress", 1, "the folder exists"),
        ("one/model.safetensors one/model.hrz", 1, "would replace the input"),
        ("one one --compress --dtype float32", 1, "would replace the input"),
        ("one out.safetensors --compress", 1, "the other format"),
        ("one out --decompress", 1, "no .hrz file"),
        ("both/a.hrz out --compress", 1, "compressed already"),
        ("both out --compress", 1, "in both formats"),
        ("pointer out --compress", 1, "x.safetensors"),
        ("one out --compress --decompress", 2, "not both"),
    ],
)
def test_a_refusal_changes_nothing(no_gpu, plain, tmp_path, arguments, status, words):
    for name in ("one/model.safetensors", "both/a.safetensors", "pointer/model.safetensors"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(ODD_FILE)
    (tmp_path / "pointer/x.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    no_gpu.json("convert", tmp_path / "one", tmp_path / "both/a.hrz")
    before = contents(tmp_path)
    result = no_gpu.headrace("convert", *arguments.split(), cwd=tmp_path)
    assert result.returncode == status
    assert words in result.stderr
    assert contents(tmp_path) == before


def test_a_stale_file_never_takes_the_place_of_compressed_shards(no_gpu, plain, tmp_path):
    no_gpu.json("convert", plain, tmp_path / "small", "--compress")
    (tmp_path / "small/model.safetensors").write_bytes(ODD_FILE)
    result = no_gpu.headrace("convert", tmp_path / "small", tmp_path / "back", "--decompress")
    assert result.returncode == 1
    assert "in both formats" in result.stderr
    assert not (tmp_path / "back").exists()


def test_a_second_read_that_differs_commits_nothing(no_gpu, web, tmp_path):
    source = tmp_path / "a.safetensors"
    save_file({"x": np.resize(WEIGHTS["noise"], 1 << 20)}, source)
    content = source.read_bytes()
    url, ends = web.put("a.safetensors", content), []

    def change_the_first_read(request, reply):
        if reply.status == 206 and request.range.stop == len(content):
            ends.append(request)
            reply.body = reply.body[:-1] + bytes([content[-1] ^ (len(ends) == 1)])

    web.meddle = change_the_first_read
    result = no_gpu.having(no_proxy="*").headrace("convert", url, tmp_path / "a.hrz")
    assert result.returncode == 1
    assert "the tensor 'x' was read back, and differs" in result.stderr
    assert names_in(tmp_path) == ["a.safetensors"]


def test_the_other_commands_take_a_compressed_model(no_gpu, plain, tmp_path):
    small = tmp_path / "small"
    stored = no_gpu.json("convert", plain, small, "--compress")["stored_bytes"]
    total = sum(array.nbytes for array in WEIGHTS.values())
    on_disk = sum(path.stat().st_size for path in small.glob("*.hrz"))
    assert on_disk - 2000 < stored < on_disk
    for command in ("inspect", "load"):
        report = no_gpu.json(command, small)
        assert (report["bytes"], report["stored_bytes"]) == (total, stored)
        assert f"a ratio of {total / stored:.2f}" in no_gpu.headrace(command, small).stdout
    assert no_gpu.json("verify", small)["passed"] == len(WEIGHTS)
    no_gpu.json("convert", small, tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), WEIGHTS)


def test_each_block_of_a_tensor_larger_than_a_batch_is_checked(no_gpu, tmp_path):
    source, small, back = (tmp_path / name for name in ("a.safetensors", "a.hrz", "b.safetensors"))
    save_file({"x": np.resize(WEIGHTS["noise"], (BATCH // 1000 + 300, 1000))}, source)
    no_gpu.json("convert", source, small)
    no_gpu.json("convert", small, back, "--decompress")
    assert back.read_bytes() == source.read_bytes()
    with small.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"damage")
    for flags in ([], ["--decompress"]):
        result = no_gpu.headrace("convert", small, tmp_path / "out", *flags)
        assert result.returncode == 1
        assert "'x'" in result.stderr
    assert no_gpu.headrace("diff", source, small).returncode == 2
    assert names_in(tmp_path) == ["a.hrz", "a.safetensors", "b.safetensors"]
