"""What the path of a save stands for."""

import json
from pathlib import Path

import pytest
from places import assert_same_model
from references import random_model, reference_load, reference_save

import headrace as hr

OLD, NEW = random_model(seed=1), random_model()

on_each_save = pytest.mark.parametrize(
    "save", [hr.save, lambda *arguments: hr.save_async(*arguments).wait()], ids=["now", "async"]
)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@on_each_save
@pytest.mark.parametrize(
    "url",
    [
        "gs://bucket/run?key=secret",
        "AZ://me:secret@box/m.safetensors",
        Path("hf://owner/name"),
        "simplecache::gs://bucket/run",
        "file://elsewhere/run",
    ],
    ids=str,
)
def test_a_url_is_refused_without_its_secrets(tmp_path, save, url):
    with pytest.raises(hr.UnsupportedError) as caught:
        save(NEW, url)
    assert "secret" not in f"{caught.value} {caught.value.path}"
    assert not names_in(tmp_path)


@on_each_save
@pytest.mark.parametrize("start", ["file://", "file://localhost", "file:"])
def test_a_file_url_is_a_path(tmp_path, save, start):
    url = f"{start}{tmp_path}/my%20run"
    save(NEW, url)
    assert names_in(tmp_path) == {"my run"}
    assert_same_model(reference_load(tmp_path / "my run"), NEW)
    assert_same_model(hr.load(url), NEW)


@pytest.mark.parametrize("name", ["out.parquet", "out.ZARR", "run.pth.tar", "x.npy.gz", "w.hdf5"])
def test_the_suffix_of_another_format_is_refused_and_a_slash_makes_a_folder(tmp_path, name):
    with pytest.raises(hr.ArgumentError, match="slash"):
        hr.save(NEW, name)
    assert not names_in(tmp_path)
    hr.save(NEW, f"{name}/")
    assert_same_model(reference_load(tmp_path / name), NEW)


def test_a_folder_of_another_format_is_not_taken_for_a_models(tmp_path):
    (tmp_path / "table.parquet").mkdir()
    with pytest.raises(hr.ArgumentError, match="not a model's folder"):
        hr.save(NEW, "table.parquet")


@pytest.mark.parametrize("name", ["llama-3.1", "lr0.001", "./gs:/run", "12:30"])
def test_dots_and_colons_may_be_in_a_folders_name(tmp_path, name):
    hr.save(NEW, name)
    assert_same_model(reference_load(tmp_path / name), NEW)


@pytest.mark.parametrize(
    "names",
    [
        ["diffusion_pytorch_model.safetensors"],
        ["diffusion_pytorch_model.safetensors.index.json"],
        ["diffusion_pytorch_model.bin", "model.safetensors"],
        ["adapter_model.safetensors"],
        ["adapter_model.bin", "adapter_config.json", "model.safetensors"],
    ],
    ids=" ".join,
)
def test_a_folder_whose_library_would_load_other_weights_is_refused(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    file = tmp_path / f"{names[0].split('.')[0]}.safetensors"
    with pytest.raises(hr.ArgumentError, match=f"Give '{file}' as the path"):
        hr.save(NEW, tmp_path)
    assert names_in(tmp_path) == set(names)
    hr.save(NEW, file)
    assert_same_model(reference_load(file), NEW)


def test_other_tensors_in_a_folder_are_only_neighbours(tmp_path):
    hr.save(OLD, "optimizer.safetensors")
    hr.save(NEW, tmp_path)
    assert_same_model(reference_load(tmp_path), NEW)
    assert_same_model(reference_load(tmp_path / "optimizer.safetensors"), OLD)


@pytest.mark.parametrize("stem", ["diffusion_pytorch_model", "model"])
def test_a_librarys_file_becomes_shards_and_one_file_again(tmp_path, stem):
    file, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    shards = [f"{stem}-0000{number}-of-00002.safetensors" for number in (1, 2)]
    reference_save(OLD, tmp_path / file)
    for model in (OLD, NEW):
        hr.save(model, file, max_shard_size=2048)
        assert names_in(tmp_path) == {index, *shards}
        assert set(json.loads(Path(index).read_text())["weight_map"].values()) == set(shards)
        assert_same_model(reference_load(Path(shards[0])) | reference_load(Path(shards[1])), model)
        assert_same_model(hr.load(file), model)
    hr.save(OLD, file)
    assert names_in(tmp_path) == {file}


def test_shards_keep_other_names_where_a_link_cannot_be_made(tmp_path):
    obstacle = "model-00002-of-00002.safetensors"
    (tmp_path / obstacle).mkdir()
    hr.save(NEW, tmp_path, max_shard_size=2048)
    assert_same_model(reference_load(tmp_path), NEW)
    assert {path.name for path in tmp_path.glob("model-*")} == {obstacle}
