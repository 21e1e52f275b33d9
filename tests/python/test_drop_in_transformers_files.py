"""How `from_pretrained` finds and checks a model's files, beside transformers' own."""

import json
import os

import pretrained
import pytest
import torch
import transformers as tf
from hrz_reference import wrap_folder
from pretrained import load_both_ways
from tiny_models import (
    assert_same,
    edit_json,
    output_of,
    save,
    save_as_bin,
    tensors_of,
)

import headrace as hr
from headrace.transformers import from_pretrained

device = pretrained.device


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"], ids=["single", "sharded"])
def test_a_compressed_model_is_the_usual_one(folder, device, shard_size):
    repository, commit = folder / "models--someone--tiny", "a" * 40
    auto_class = save("decoder", snapshot := repository / "snapshots" / commit)
    theirs = auto_class.from_pretrained(str(snapshot)).to(device)
    hr.save(theirs, snapshot, compress=True, max_shard_size=shard_size)
    assert_same(from_pretrained(auto_class, snapshot, device=device), theirs)
    with pytest.raises(OSError, match="no file named"):
        auto_class.from_pretrained(str(snapshot))

    hub = {"cache_dir": folder, "revision": commit, "local_files_only": True}
    cached = from_pretrained(auto_class, "someone/tiny", device=device, **hub)
    assert torch.equal(output_of(cached), output_of(theirs))

    theirs.save_pretrained(snapshot)
    with pytest.raises(hr.ArgumentError, match="both formats"):
        from_pretrained(auto_class, snapshot)
    with pytest.raises(hr.ArgumentError, match="both formats"):
        from_pretrained(auto_class, "someone/tiny", **hub)


def test_a_compressed_variant_is_found(folder):
    auto_class = save("decoder", folder, variant="fp16", max_shard_size="4KB")
    theirs = auto_class.from_pretrained(str(folder), variant="fp16")
    assert_same(from_pretrained(auto_class, wrap_folder(folder), variant="fp16"), theirs)


def test_a_flawed_index_gives_what_transformers_makes_of_it(folder):
    auto_class = save("decoder", folder, max_shard_size="4KB")
    index = folder / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    weight_map["model.rotary_emb.inv_freq"] = weight_map.pop("model.norm.weight")
    edit_json(index, weight_map=weight_map, metadata={"loss": float("nan")})
    load_both_ways(auto_class, folder, "cpu")


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"], ids=["single", "sharded"])
def test_a_cached_repository_is_found_by_the_hub_arguments(folder, device, shard_size):
    repository, commit = folder / "models--someone--tiny", "a" * 40
    part = repository / "snapshots" / commit / "part"
    auto_class = save("decoder", part, variant="fp16", max_shard_size=shard_size)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    hub = {"cache_dir": folder, "revision": "v2", "local_files_only": True, "token": False}
    load_both_ways(auto_class, "someone/tiny", device, subfolder="part", variant="fp16", **hub)
    load_both_ways(auto_class, part.parent, device, subfolder="part", variant="fp16")
    with pytest.raises(OSError, match=r"not appear to have|couldn't connect"):
        from_pretrained(auto_class, "someone/tiny", subfolder="part", **hub)


def test_the_weights_are_of_the_configs_commit_though_the_branch_moves(folder, monkeypatch):
    repository, old, new = folder / "models--someone--tiny", "a" * 40, "b" * 40
    auto_class = save("decoder", repository / "snapshots" / old)
    save("decoder", repository / "snapshots" / new, torch.bfloat16)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(old)
    expected = auto_class.from_pretrained(repository / "snapshots" / old)
    read_config = tf.AutoConfig.from_pretrained

    def read_config_and_push(*arguments, **options):
        config = read_config(*arguments, **options)
        (repository / "refs" / "main").write_text(new)
        return config

    monkeypatch.setattr(tf.AutoConfig, "from_pretrained", read_config_and_push)
    hub = {"cache_dir": folder, "local_files_only": True, "token": False}
    model = from_pretrained(auto_class, "someone/tiny", **hub)
    torch.testing.assert_close(tensors_of(model), tensors_of(expected), rtol=0, atol=0)


def test_the_config_may_name_the_weights_but_only_in_its_folder(folder, device):
    auto_class = save("decoder", folder, variant="other")
    edit_json(folder / "config.json", transformers_weights="model.other.safetensors")
    load_both_ways(auto_class, folder, device)
    edit_json(folder / "config.json", transformers_weights="../model.safetensors")
    with pytest.raises(ValueError, match="inside the model directory"):
        from_pretrained(auto_class, folder)


def test_an_auto_class_takes_the_path_of_a_config(folder):
    auto_class = save("decoder", folder)
    tf.AutoConfig.from_pretrained(folder, rms_norm_eps=0.1).save_pretrained(folder / "other")
    model = from_pretrained(
        auto_class, folder, config=folder / "other", use_cache=False, dtype="float16"
    )
    assert (model.config.rms_norm_eps, model.config.use_cache) == (0.1, False)
    assert model.dtype == torch.float16


@pytest.mark.parametrize("sharded", [False, True], ids=["single", "sharded"])
def test_bin_files_load_where_transformers_takes_them(folder, device, sharded):
    auto_class = save("decoder", folder)
    save_as_bin(auto_class, folder, sharded)
    load_both_ways(auto_class, folder, device)
    load_both_ways(auto_class, folder, device, use_safetensors=False)
    (folder / "model.safetensors").unlink()
    load_both_ways(auto_class, folder, device)
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        from_pretrained(auto_class, folder, use_safetensors=True)


def test_nothing_in_a_bin_file_is_run(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    state = save("decoder", folder).from_pretrained(folder).state_dict()
    torch.save(state | {"trap": Trap()}, folder / "pytorch_model.bin")
    edit_json(folder / "config.json", dtype=None)
    model = from_pretrained(folder, use_safetensors=False, weights_only=False)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not (folder / "ran").exists()


def test_a_missing_shard_is_named(folder):
    save("decoder", folder, max_shard_size="4KB")
    shard = max(folder.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        from_pretrained(folder)


@pytest.mark.parametrize("kind", ["decoder", "experts"])
def test_damage_is_found_by_the_stored_checksums(folder, device, kind):
    save(kind, folder)
    path = folder / "model.safetensors"
    stored = hr.load(path, framework="torch")
    victim = stored[max(name for name in stored if "mlp" in name or "experts" in name)]
    hr.save(stored, path)
    path.write_bytes(path.read_bytes().replace(victim.numpy().tobytes(), bytes(victim.nbytes)))
    with pytest.raises(hr.ChecksumError):
        from_pretrained(folder, device=device)


def test_a_tie_that_only_headrace_knows_of_is_filled(tmp_path):
    config = tf.GPT2Config(n_layer=2, n_embd=8, n_head=1, vocab_size=16, n_positions=8)
    model = tf.GPT2LMHeadModel(config)
    model.transformer.h[1].mlp = model.transformer.h[0].mlp
    hr.save(model, tmp_path, repeat_tied=False)
    config.save_pretrained(tmp_path)
    loaded = from_pretrained(tf.GPT2LMHeadModel, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_file_url_is_a_path(tmp_path):
    auto_class = save("decoder", folder := tmp_path / "my model")
    ours, theirs = from_pretrained(folder.as_uri()), auto_class.from_pretrained(folder)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
