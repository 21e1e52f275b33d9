import json
import os

import pytest
from conftest import BUILD


def test_load_and_inspect_take_a_url(web, machine, target, crc32c):
    machine = machine.having(no_proxy="*")
    weights = os.urandom(100_000)
    header = json.dumps({"w": {"dtype": "U8", "shape": [100_000], "data_offsets": [0, 100_000]}})
    content = len(header).to_bytes(8, "little") + header.encode() + weights
    url = web.put("model/model.safetensors", content)
    for arguments, expected in (([url, "--raw"], content), ([f"{web.origin}/model/"], weights)):
        report = machine.json("load", "--checksum", *arguments)
        assert (report["target"], report["crc32c"]) == (target, f"{crc32c(expected):08x}")
    assert machine.json("inspect", f"{url}?key=1")["files"] == [url]


def test_no_command_shows_a_urls_secrets(web, no_gpu):
    shown = web.put("data", b"abc")
    url = shown.replace("//", "//me:hunter2@") + "?Signature=hunter2"
    for arguments, status in (
        (["load", url], 0),
        (["inspect", url], 1),
        (["verify", url], 1),
        (["matmul", url, url, "-o", url], 1),
        (["load", "a", url], 2),
        ([url], 2),
    ):
        result = no_gpu.having(no_proxy="*").headrace(*arguments)
        assert result.returncode == status
        assert shown in result.stdout + result.stderr
        assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.parametrize("start", ["htps://", "https//"])
def test_no_command_shows_the_secrets_of_a_misspelt_url(no_gpu, start):
    url = f"{start}me:hunter2@127.0.0.1:0/data?Signature=hunter2"
    for arguments in (
        ["load", url],
        ["inspect", url, "--json"],
        ["verify", url],
        ["matmul", url, url, "-o", url],
        ["bench", url],
        ["gdsio", "-f", url, "-x", "1", "-I", "0"],
        ["load", "a", url],
    ):
        result = no_gpu.headrace(*arguments)
        assert result.returncode != 0
        assert "127.0.0.1:0/data" in result.stdout + result.stderr
        assert "hunter2" not in result.stdout + result.stderr


def test_without_a_fit_libcurl_only_urls_fail(web, no_gpu, data, tmp_path):
    (tmp_path / "libcurl.so.4").symlink_to(BUILD / "fake/cuda/libcuda.so.1")
    machine = no_gpu.having(LD_LIBRARY_PATH=str(tmp_path))
    assert machine.headrace("load", data).returncode == 0
    result = machine.headrace("load", web.put("data", b"abc"))
    assert "`sudo apt-get install libcurl4`" in result.stderr


def test_the_command_streams_from_the_hub_or_uses_its_cache(web, no_gpu, tmp_path, crc32c):
    header = json.dumps({"w": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]}}).encode()
    start, commit = len(header).to_bytes(8, "little") + header, "a" * 40
    listing = {"sha": commit, "siblings": [{"rfilename": "model.safetensors"}]}
    web.put("api/models/org/name-1.5/revision/main", json.dumps(listing).encode())
    web.put(f"org/name-1.5/resolve/{commit}/model.safetensors", start + b"web")
    machine = no_gpu.having(
        no_proxy="*", HF_ENDPOINT=web.origin, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0"
    )
    arguments = "load", "--checksum", "hf://org/name-1.5"
    assert machine.json(*arguments)["crc32c"] == f"{crc32c(b'web'):08x}"
    snapshot = tmp_path / "hub/models--org--name-1.5/snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").write_bytes(start + b"own")
    assert machine.json(*arguments)["crc32c"] == f"{crc32c(b'own'):08x}"
    assert "write hf://org/name-1.5" in machine.headrace("load", "org/name-1.5").stderr


def test_convert_copies_the_other_files_of_a_repository(web, no_gpu, tmp_path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]}}).encode()
    weights, commit = len(header).to_bytes(8, "little") + header + b"web", "a" * 40
    others = {"model_index.json": b"{}", "vae/a b.txt": b"words", "empty": b""}
    kept = others | {"vae/diffusion_pytorch_model.safetensors": weights}
    files = kept | {"vae/diffusion_pytorch_model.bin": b"old"}

    def put_listing(names):
        listing = {"sha": commit, "siblings": [{"rfilename": name} for name in names]}
        for revision in ("main", commit):
            web.put(f"api/models/org/name/revision/{revision}", json.dumps(listing).encode())

    def contents(folder):
        paths = filter(os.path.isfile, folder.rglob("*"))
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    put_listing(files)
    for name, content in files.items():
        web.put(f"org/name/resolve/{commit}/{name}", content)
    machine = no_gpu.having(
        no_proxy="*", HF_ENDPOINT=web.origin, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0"
    )
    report = machine.json("convert", "hf://org/name", tmp_path / "out")
    assert report["skipped"] == ["vae/diffusion_pytorch_model.bin"]
    assert contents(tmp_path / "out").keys() == kept.keys()
    assert contents(tmp_path / "out").items() > others.items()
    assert machine.json("diff", "hf://org/name/vae", tmp_path / "out/vae")["equal"]

    machine.json("convert", "hf://org/name", tmp_path / "small", "--compress")
    machine.json("convert", tmp_path / "small", tmp_path / "back", "--decompress")
    assert contents(tmp_path / "back") == kept

    put_listing([*files, "../outside"])
    assert "outside it" in machine.headrace("convert", "hf://org/name", tmp_path / "no").stderr
