"""What the path of a save stands for."""

import json
from pathlib import Path

import numpy as np
import pytest
from places import assert_same_model
from references import random_model, reference_load, reference_save

import headrace as hr
from headrace.safetensors import numpy as drop_in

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


def test_the_drop_in_loads_from_the_file_url_that_it_saved_to(tmp_path):
    url = (tmp_path / "my model.safetensors").as_uri()
    drop_in.save_file({"w": np.arange(3)}, url)
    assert names_in(tmp_path) == {"my model.safetensors"}
    assert drop_in.load_file(url)["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "name",
    [
        "out.parquet",
        "out.ZARR",
        "run.pth.tar",
        "x.npy.gz",
        "w.hdf5",
        "a.tfrecord",
        "a.tif",
    ],
)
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


@pytest.mark.parametrize("name", ["run.npy", "run.npz"])
def test_an_existing_folder_takes_a_checkpoint_whatever_its_suffix(tmp_path, name):
    (tmp_path / name).mkdir()
    hr.save({"step": 7, "model": NEW}, name)
    state = hr.load(name, framework="numpy")
    assert state["step"] == 7
    assert_same_model(state["model"], NEW)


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
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(hr.ArgumentError, match=f"Give '{file}' as the path"):
            hr.save(NEW, path)
    assert names_in(tmp_path) == set(names)
    hr.save(NEW, file)
    assert_same_model(reference_load(file), NEW)


@pytest.mark.parametrize("path", [".", "model.safetensors"])
def test_a_pipeline_of_diffusers_is_refused(tmp_path, path):
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(hr.ArgumentError, match=r"unet/diffusion_pytorch_model\.safetensors"):
        hr.save(NEW, path)
    assert names_in(tmp_path) == {"model_index.json"}


def test_an_adapter_never_becomes_shards(tmp_path):
    file = tmp_path / "adapter_model.safetensors"
    hr.save(OLD, file, max_shard_size="1GB")
    with pytest.raises(hr.ArgumentError, match="PEFT reads no shards"):
        hr.save(NEW, file, max_shard_size=2048)
    assert names_in(tmp_path) == {file.name}
    assert_same_model(reference_load(file), OLD)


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


def test_a_save_to_the_single_file_removes_shards_that_have_no_index(tmp_path):
    hr.save(OLD, tmp_path, max_shard_size=2048)
    (tmp_path / "model.safetensors.index.json").unlink()
    hr.save(NEW, "model.safetensors")
    assert names_in(tmp_path) == {"model.safetensors"}


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: reference_save(OLD, path)])
def test_shards_keep_other_names_where_something_else_has_a_usual_one(tmp_path, make):
    other = tmp_path / "model-00002-of-00002.safetensors"
    make(other)
    before = other.stat()
    for model in (OLD, NEW):
        hr.save(model, tmp_path, max_shard_size=2048)
        assert_same_model(reference_load(tmp_path), model)
        assert (list(tmp_path.glob("model-*")), other.stat()) == ([other], before)
        assert len(names_in(tmp_path)) == 4
