"""hf:// URLs against a mock Hub: through the real huggingface_hub, and streamed without it."""

import hashlib
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from fetching import SECRET, read
from hrz_reference import wrap_folder
from places import assert_same_model
from processes import run_python
from references import reference_save, reference_save_shards
from web import NOWHERE, Reply

import headrace as hr

SHARDS = [{"a": np.arange(3)}, {"b": np.arange(40_000)}, {"c": np.arange(5)}]
WHOLE = SHARDS[0] | SHARDS[1] | SHARDS[2]
INDEX = "model.safetensors.index.json"
SHARD_NAMES = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


class Hub:
    """Answers the Hub's API and its resolvers from the commits that `push` has made."""

    def __init__(self, web):
        self.web, self.revisions = web, {}
        web.meddle = self.answer

    def push(self, repository, folder, revision="main"):
        files = {str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*.*")}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        for name in (revision, commit):
            self.revisions[repository, name] = commit, files
            for file, content in files.items():
                self.web.put(f"{repository}/resolve/{name}/{file}", content)
        return commit

    def answer(self, request, reply):
        path = request.target.partition("?")[0]
        match = re.fullmatch("/api/(?:models/)?(.+)/(revision|tree)/([^/]+)()", path)
        match = match or re.fullmatch("/(.+)/(resolve)/([^/]+)/(.*)", path)
        if not match or not any(match[1] == repository for repository, _ in self.revisions):
            return Reply(401, {"X-Error-Code": "RepoNotFound"})
        repository, kind, revision, file = map(unquote, match.groups())
        if (repository, revision) not in self.revisions:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.revisions[repository, revision]
        if kind == "resolve":
            reply.headers["X-Repo-Commit"] = commit
            return reply if file in files else Reply(404, {"X-Error-Code": "EntryNotFound"})
        listing = {"id": repository, "sha": commit, "siblings": [{"rfilename": it} for it in files]}
        tree = [{"type": "file", "path": it, "size": len(files[it]), "oid": "0"} for it in files]
        return Reply(200, {}, json.dumps(tree if kind == "tree" else listing).encode())

    def take_fetched(self):
        """The files whose content was asked for since the last call."""
        requests, self.web.requests = self.web.requests, []
        return {
            request.name.rpartition("/")[2]
            for request in requests
            if request.method == "GET" and "/resolve/" in request.name
        }


@pytest.fixture
def hub(web, settings, tmp_path, monkeypatch):
    """This process streams, as every language but Python does. Its children use the library."""
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub.errors", None)
    settings(HF_ENDPOINT=web.origin, HF_HOME=tmp_path / "hf", HEADRACE_HTTP_ATTEMPTS=1)
    settings(HF_HUB_DISABLE_PROGRESS_BARS=1, HF_HUB_DISABLE_TELEMETRY=1, HF_HUB_DISABLE_XET=1)
    hub = Hub(web)
    (model := tmp_path / "model").mkdir()
    reference_save_shards(SHARDS, model)
    reference_save({"a": np.zeros(1)}, model / "model.fp16.safetensors")
    (model / "pytorch_model.bin").write_bytes(b"another format")
    (model / "unet").mkdir()
    reference_save({"u": np.ones(2)}, model / "unet/diffusion_pytorch_model.safetensors")
    reference_save({"u": np.zeros(2)}, model / "unet/diffusion_pytorch_model.fp16.safetensors")
    np.save(model / "a.npy", np.eye(2) * 3)
    for repository in ("org/name", "gpt2", "datasets/org/rows"):
        hub.push(repository, model)
    hub.push("org/name", model / "unet", "refs/pr/3")
    return hub


def test_a_model_is_streamed_from_one_commit_in_one_format(hub, device, tmp_path):
    assert_same_model(hr.load("hf://org/name", device=device), WHOLE)
    assert not any("/resolve/main/" in request.name for request in hub.web.requests)
    assert hub.take_fetched() == {INDEX, *SHARD_NAMES}
    assert not (tmp_path / "hf").exists()


def test_a_compressed_model_is_streamed_and_downloaded(hub, tmp_path):
    hub.push("org/small", wrap_folder(tmp_path / "model"))
    files = {name.replace(".safetensors", ".hrz") for name in (INDEX, *SHARD_NAMES)}
    assert_same_model(hr.load("hf://org/small"), WHOLE)
    assert hub.take_fetched() == files
    run_python("import headrace as hr; assert hr.load('hf://org/small')['b'].shape == (40_000,)")
    assert hub.take_fetched() == files
    hub.push("org/small", reference_save_shards(SHARDS, tmp_path / "model"))
    with pytest.raises(hr.ArgumentError, match="both formats"):
        hr.load("hf://org/small")


@pytest.mark.parametrize(
    "url",
    [
        "org/name/unet",
        "org/name@main/unet/",
        "org/name@refs/pr/3",
        "org/name@refs%2Fpr%2F3/diffusion_pytorch_model.safetensors",
        "gpt2/unet",
        "gpt2@main/unet",
        "datasets/org/rows/unet",
    ],
)
def test_each_form_of_url_finds_its_model(hub, url):
    assert_same_model(hr.load(f"hf://{url}"), {"u": np.ones(2)})


def test_files_chunks_and_matmul_take_it_too(hub):
    for repository in ("org/name", "gpt2", "datasets/org/rows@main"):
        assert read(f"hf://{repository}/pytorch_model.bin")[0] == b"another format"
    [chunk] = hr.chunks("hf://org/name", size="1MiB", name="c", framework="numpy")
    assert chunk.tolist() == [0, 1, 2, 3, 4]
    assert hr.matmul("hf://org/name/a.npy", np.ones((2, 1))).tolist() == [[3], [3]]


def test_the_library_fetches_only_what_is_loaded_and_its_cache_serves_all(hub, settings, tmp_path):
    settings(HF_TOKEN=SECRET)
    code = "assert 'huggingface_hub' not in sys.modules\n"
    code += "print(*hr.inspect('hf://org/name').tensors)\n"
    code += "print(hr.load('hf://org/name', names=['c'], framework='numpy'))"
    assert run_python(code) == ["a b c", "{'c': array([0, 1, 2, 3, 4])}"]
    [snapshot] = (tmp_path / "hf/hub/models--org--name/snapshots").iterdir()
    assert {path.name for path in snapshot.iterdir()} == {INDEX, SHARD_NAMES[2]}
    assert {it.headers["Authorization"] for it in hub.web.requests if "org" in it.name} == {
        f"Bearer {SECRET}"
    }
    hub.take_fetched()
    assert_same_model(hr.load("hf://org/name"), WHOLE)
    assert hub.take_fetched() == {INDEX, *SHARD_NAMES}  # The cache did not have it whole.

    code = """
        print(*hr.load('hf://org/name'), *hr.load('hf://gpt2/unet'))
        print(hr.File('hf://datasets/org/rows/pytorch_model.bin').size)
    """
    assert run_python(code) == ["a b c u", "14"]
    others = {"diffusion_pytorch_model.safetensors", "pytorch_model.bin"}
    assert hub.take_fetched() == {*SHARD_NAMES[:2], *others}
    assert run_python(code, HF_HUB_OFFLINE="1") == ["a b c u", "14"]
    assert not hub.web.requests

    for variables in ({}, {"HF_HUB_OFFLINE": 1}, {"HF_HUB_OFFLINE": 0, "HF_ENDPOINT": NOWHERE}):
        settings(**variables)
        assert_same_model(hr.load("hf://org/name"), WHOLE)
        assert read("hf://datasets/org/rows/pytorch_model.bin")[0] == b"another format"
        assert not hub.take_fetched()
    settings(HF_ENDPOINT=hub.web.origin)
    hub.push("org/name", tmp_path / "model/unet")
    assert_same_model(hr.load("hf://org/name"), {"u": np.ones(2)})


def test_some_shards_of_a_checkpoint_load_by_themselves(hub, tmp_path):
    tied = np.arange(300)
    saved = {"model": {"a": tied, "b": np.ones(300), "c": np.ones(300), "d": tied}, "step": 1}
    hr.save(saved, f"{tmp_path}/saved/", max_shard_size=3000)
    hub.push("org/saved", tmp_path / "saved")
    code = """
        for names in (["model.c"], ["model.b", "model.c"], ["model.d"]):
            loaded = hr.iter_tensors("hf://org/saved", names=names, framework="numpy")
            print(*(int(tensor.sum()) for _, tensor in loaded))
    """
    assert run_python(code) == ["300", "300 300", "44850"]


def test_a_tensor_in_parts_needs_all_the_shards(hub):
    hub.push("org/parts", Path(__file__).parents[1] / "stored/0.4/parts")
    code = "grid = hr.load('hf://org/parts', names=['model.grid'], framework='numpy')\n"
    code += "print(*grid['model.grid'].flat)"
    assert run_python(code) == ["1.0 2.0 4.0 8.0 16.0 32.0"]


def test_the_index_decides_between_two_shards_that_hold_one_tensor(hub, tmp_path):
    reference_save(SHARDS[2] | {"a": np.zeros(3, int)}, tmp_path / "model" / SHARD_NAMES[2])
    hub.push("org/twice", tmp_path / "model")
    code = "print(*hr.load('hf://org/twice', names=['a', 'c'], framework='numpy').values())"
    assert run_python(code) == ["[0 1 2] [0 1 2 3 4]"]


def test_the_safetensors_drop_in_takes_it_too(hub):
    code = f"""
        from headrace.safetensors import numpy, safe_open

        file = "hf://org/name/{SHARD_NAMES[0]}"
        with safe_open(file, "np") as opened:
            print(opened.get_tensor("a"), numpy.load_file(file)["a"])
    """
    assert run_python(code) == ["[0 1 2] [0 1 2]"]


@pytest.mark.slow
def test_ranks_fetch_one_model_at_once(hub, tmp_path):
    def run_rank(rank):
        code = f"""
            import torch.distributed as dist
            import headrace.distributed as hd

            dist.init_process_group("gloo", "file://{tmp_path}/store", rank={rank}, world_size=2)
            loaded = hd.load("hf://org/name", split={{"c": 0}}, framework="numpy")
            print(loaded["a"], loaded["c"])
            dist.destroy_process_group()
        """
        return run_python(code, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(run_rank, (0, 1))] == [["[0 1 2] [0 1 2]"], ["[0 1 2] [3 4]"]]


@pytest.mark.slow
def test_the_transformers_drop_in_takes_it_too(hub, tmp_path):
    (model := tmp_path / "tiny").mkdir()
    config = {"model_type": "gpt2", "architectures": ["GPT2Model"], "vocab_size": 3}
    (model / "config.json").write_text(
        json.dumps(config | {"n_embd": 2, "n_head": 1, "n_layer": 0})
    )
    reference_save({"ln_f.bias": np.array([3, 4], "f4")}, model / "model.safetensors")
    hub.push("org/tiny", model)
    hub.push("org/nested", tmp_path, "v1")
    code = """
        from headrace.transformers import from_pretrained

        for url in ("hf://org/tiny", "hf://org/nested@v1/tiny"):
            print(from_pretrained(url).ln_f.bias.tolist())
    """
    assert run_python(code, TRANSFORMERS_VERBOSITY="error") == ["[3.0, 4.0]"] * 2


def test_a_model_that_lacks_a_shard_is_never_loaded_in_part(hub, tmp_path):
    (tmp_path / "model" / SHARD_NAMES[1]).unlink()
    hub.push("org/broken", tmp_path / "model")
    code = """
        try:
            print(*hr.load("hf://org/broken"))
        except hr.FormatError as error:
            print(error)
    """
    [line] = run_python(code)
    assert SHARD_NAMES[1] in line


def test_failures_are_named_with_and_without_the_library(hub, settings):
    urls = ["hf://org/none", "hf://org/name@none", "hf://org/name/none.npy", "hf://org/name/none"]
    code = """
        for url in sys.argv[1:]:
            try:
                hr.load(url)
            except hr.NotFoundError as error:
                print(error)
    """
    causes = ["no such repository", "no such revision", "no such file", "no such file or folder"]
    for line, cause in zip(run_python(code, *urls), causes, strict=True):
        assert cause in line
    causes = ["set HF_TOKEN", "'hf://org/name@none'.*revision", "no such file", "no such file"]
    for url, cause in zip(urls, causes, strict=True):
        with pytest.raises(hr.StorageError, match=cause):
            hr.load(url)
    settings(HF_HUB_OFFLINE=1)
    hub.take_fetched()
    for call in (hr.load, hr.File):
        with pytest.raises(FileNotFoundError, match="not in the cache, and HF_HUB_OFFLINE is set"):
            call("hf://org/name/a.npy")
    assert not hub.web.requests


@pytest.mark.parametrize("url", ["", "org/name/../x", "org/name@..%2F..", "a b", "me:hunter2@x/y"])
def test_a_malformed_url_is_refused_before_any_request(hub, url):
    with pytest.raises(hr.ArgumentError, match="Write hf://ORG/NAME") as caught:
        hr.load(f"hf://{url}")
    assert SECRET not in str(caught.value)
    assert not hub.web.requests


def test_a_bare_name_that_is_no_path_suggests_the_url(hub, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        with pytest.raises(FileNotFoundError, match=r"write hf://org/Name-3\.1"):
            hr.load("org/Name-3.1")
        for path in ("model/none.safetensors", os.fspath(tmp_path / "none")):
            with pytest.raises(FileNotFoundError, match=r"Check the path\.$"):
                hr.load(path)
    assert not hub.web.requests
