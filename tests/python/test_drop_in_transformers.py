"""`from_pretrained` beside transformers' own, which gives every expected value."""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf
from hrz_reference import wrap_folder
from machine import GPU, HAS_REAL_GPU, require_hub
from safetensors.torch import load_file, save_file
from tiny_models import (
    KINDS,
    TEXT,
    assert_same,
    edit_json,
    output_of,
    save,
    save_adapter,
    save_as_bin,
    tensors_of,
)

import headrace as hr
from headrace._patch.lazy_tensor import LazyTensor
from headrace.transformers import from_pretrained

REAL_MODEL = "distilbert/distilgpt2"


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def device(request):
    return request.param


def load_both_ways(model_class, name, device, **options):
    """Gives Headrace's model, once it has proved the same. New heads are drawn from one seed."""
    torch.manual_seed(1)
    theirs = model_class.from_pretrained(str(name), **options).to(device)
    torch.manual_seed(1)
    ours = from_pretrained(model_class, name, device=device, **options)
    assert_same(ours, theirs)
    return ours


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"], ids=["single", "sharded"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_model_is_the_usual_one(folder, device, kind, shard_size):
    auto_class = save(kind, folder, max_shard_size=shard_size)
    assert (folder / "model.safetensors").exists() == (shard_size == "1GB")
    load_both_ways(auto_class, folder, device)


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


def test_each_weight_is_read_once_into_the_memory_that_the_model_keeps(folder, device, monkeypatch):
    auto_class = save("decoder", folder)
    filled, allocate = set(), LazyTensor.allocate

    def watched(*arguments):
        tensor, reads = allocate(*arguments)
        filled.add(tensor.data_ptr())
        return tensor, reads

    monkeypatch.setattr(LazyTensor, "allocate", watched)
    with hr.record() as reports:
        model = from_pretrained(auto_class, folder, device=device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {parameter.data_ptr() for parameter in model.parameters()} == filled
    assert sum(report.bytes for report in reports) == 4 * model.num_parameters()


def test_weights_that_the_class_has_no_use_for_are_not_read(folder, device):
    save("encoder-decoder", folder)
    with hr.record() as reports:
        model = load_both_ways(tf.T5EncoderModel, folder, device)
    assert sum(report.bytes for report in reports) == 4 * model.num_parameters()


def test_without_a_class_the_config_names_it(folder, device):
    auto_class = save("encoder", folder)
    theirs = auto_class.from_pretrained(str(folder)).to(device)
    assert_same(from_pretrained(folder, device=device), theirs)
    edit_json(folder / "config.json", architectures=["NoSuchModel"])
    with pytest.raises(hr.ArgumentError, match=r"NoSuchModel.*Give a class"):
        from_pretrained(folder, device=device)


@pytest.mark.parametrize("stated", ["bfloat16", "float32", None])
@pytest.mark.parametrize(
    "options", [{}, {"dtype": "auto"}, {"dtype": torch.float32}, {"torch_dtype": "float16"}]
)
def test_the_type_is_the_one_asked_for_or_stated_or_stored(folder, device, stated, options):
    auto_class = save("decoder", folder, torch.bfloat16, max_shard_size="4KB")
    edit_json(folder / "config.json", dtype=stated)
    load_both_ways(auto_class, folder, device, **options)


def test_modules_kept_in_float32_lose_no_bits(folder, device):
    model = load_both_ways(save("encoder-decoder", folder), folder, device, dtype="float16")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.float32}


@pytest.mark.parametrize("stored", [torch.float32, torch.float64])
def test_casts_overflow_and_round_as_in_transformers(folder, device, stored):
    auto_class = save("decoder", folder, stored)
    tensors = load_file(folder / "model.safetensors")
    # From float64, PyTorch rounds the second to a tie first, and then to even.
    tensors["model.norm.weight"][:2] = torch.tensor([1e5, 1 + 2**-11 + 2**-40], dtype=stored)
    save_file(tensors, folder / "model.safetensors")
    ours = from_pretrained(auto_class, folder, device=device, dtype="float16")
    theirs = auto_class.from_pretrained(folder, dtype="float16").to(device)
    torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), rtol=0, atol=0)


def test_transformers_4_is_refused_by_name(folder, monkeypatch):
    monkeypatch.setattr("headrace.transformers.transformers.__version__", "4.57.1")
    with pytest.raises(hr.UnsupportedError, match=r"transformers 5 or later, but 4\.57\.1"):
        from_pretrained(folder)


def test_legacy_names_and_prefixes_are_mapped(folder, device):
    save("encoder", folder)
    stored = load_file(folder / "model.safetensors")
    legacy = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in stored.items()
    }
    save_file(legacy, folder / "model.safetensors")
    load_both_ways(tf.BertModel, folder, device, add_pooling_layer=False)


def test_a_new_head_is_initialised_and_reported(folder, device):
    save("encoder", folder)
    classifier = tf.AutoModelForSequenceClassification
    assert load_both_ways(classifier, folder, device, num_labels=5).num_labels == 5
    _, ours = from_pretrained(classifier, folder, device=device, output_loading_info=True)
    assert ours == classifier.from_pretrained(folder, output_loading_info=True)[1]


@pytest.mark.parametrize("model_class", [tf.AutoModelForCausalLM, tf.LlamaForCausalLM])
def test_options_reach_the_config_and_the_generation_config(folder, device, model_class):
    save("decoder", folder)
    edit_json(folder / "generation_config.json", max_length=7)
    for options in (
        {"use_cache": False, "attn_implementation": "eager"},
        {"vocab_size": 60, "ignore_mismatched_sizes": True},
        {"config": tf.AutoConfig.from_pretrained(folder, rms_norm_eps=0.1)},
        {"generation_config": tf.GenerationConfig(max_length=9)},
    ):
        load_both_ways(model_class, folder, device, **options)
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", max_length=11)
    load_both_ways(model_class, folder, device)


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


def test_a_models_own_code_runs_only_if_trusted(folder, device, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(folder / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    auto_class = save("decoder", folder)
    code = "import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n"
    (folder / "own.py").write_text(code)
    edit_json(folder / "config.json", auto_map={auto_class.__name__: "own.Own"})
    assert type(from_pretrained(auto_class, folder)) is tf.LlamaForCausalLM
    model = load_both_ways(auto_class, folder, device, trust_remote_code=True)
    assert type(model).__name__ == "Own"


def test_a_device_map_of_one_device_is_honoured(folder, device):
    auto_class = save("decoder", folder)
    theirs = auto_class.from_pretrained(str(folder)).to(device)
    for device_map in (device, {"": device}, {"model": device, "lm_head": torch.device(device)}):
        assert_same(from_pretrained(auto_class, folder, device_map=device_map), theirs)


def test_one_device_needs_no_accelerate(folder, monkeypatch):
    auto_class = save("decoder", folder)
    monkeypatch.setattr(tf.integrations.accelerate, "is_accelerate_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(HAS_REAL_GPU))
    with pytest.raises(ValueError, match="requires `accelerate`"):
        auto_class.from_pretrained(folder, device_map="auto")
    model = from_pretrained(folder, device_map="auto")
    assert str(model.device) == (GPU if HAS_REAL_GPU else "cpu")


def test_a_device_map_of_several_places_is_transformers_own(folder, device):
    auto_class = save("encoder", folder)
    places = {"bert.embeddings": device, "bert.encoder": "disk", "cls": device}
    options = {"device_map": places, "offload_folder": folder / "offload"}
    ours = from_pretrained(auto_class, folder, **options)
    assert ours.hf_device_map == options["device_map"]
    assert torch.equal(output_of(ours), output_of(auto_class.from_pretrained(folder, **options)))


def test_a_quantised_model_is_the_usual_one(folder, device):
    pytest.importorskip("bitsandbytes")
    auto_class = save("wide", folder)
    options = {"quantization_config": tf.BitsAndBytesConfig(load_in_4bit=True)}
    theirs = auto_class.from_pretrained(str(folder), device_map=device, **options)
    assert_same(from_pretrained(auto_class, folder, device=device, **options), theirs)
    theirs.save_pretrained(saved := folder / "quantised")
    theirs = auto_class.from_pretrained(str(saved), device_map=device)
    assert_same(from_pretrained(saved, device=device), theirs)


def test_an_adapter_is_loaded_onto_its_base(folder, device):
    auto_class = save("decoder", folder / "base")
    save_adapter(auto_class, folder / "base", folder / "adapter")
    model = load_both_ways(auto_class, folder / "adapter", device)
    assert any("lora_B" in name for name in tensors_of(model))


def test_an_auto_class_takes_the_path_of_a_config(folder):
    auto_class = save("decoder", folder)
    tf.AutoConfig.from_pretrained(folder, rms_norm_eps=0.1).save_pretrained(folder / "other")
    model = from_pretrained(
        auto_class, folder, config=folder / "other", use_cache=False, dtype="float16"
    )
    assert (model.config.rms_norm_eps, model.config.use_cache) == (0.1, False)
    assert model.dtype == torch.float16


def test_transformers_is_changed_only_for_the_calling_thread_and_until_it_returns(folder):
    class Spy(tf.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *arguments, **options):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(tf.LlamaForCausalLM.from_pretrained, folder, dtype="float16").result()
            assert not reports
            return super().from_pretrained(*arguments, **options)

    save("decoder", folder)
    before = dict(vars(tf.modeling_utils))
    with hr.record() as reports:
        model = from_pretrained(Spy, folder)
    assert sum(report.bytes for report in reports) == 4 * model.num_parameters()
    assert vars(tf.modeling_utils) == before


def test_overlapping_calls_leave_transformers_as_it_was(folder):
    """The first to start ends first, while the second has yet to read."""
    second_began, first_ended, calls = threading.Event(), threading.Event(), []

    class First(tf.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *arguments, **options):
            calls.append(pool.submit(from_pretrained, Second, folder))
            assert second_began.wait(60)
            return super().from_pretrained(*arguments, **options)

    class Second(tf.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *arguments, **options):
            second_began.set()
            assert first_ended.wait(60)
            return super().from_pretrained(*arguments, **options)

    save("decoder", folder)
    wrap_folder(folder)  # So only Headrace can load it.
    before = dict(vars(tf.modeling_utils))
    with ThreadPoolExecutor(1) as pool:
        first = from_pretrained(First, folder)
        first_ended.set()
    torch.testing.assert_close(tensors_of(calls[0].result()), tensors_of(first), rtol=0, atol=0)
    assert vars(tf.modeling_utils) == before


def test_it_is_the_same_under_the_patch(folder, device):
    auto_class = save("decoder", folder)
    with hr.patch(), hr.record() as reports:
        model = from_pretrained(auto_class, folder, device=device)
    assert sum(report.bytes for report in reports) == 4 * model.num_parameters()
    assert_same(model, auto_class.from_pretrained(str(folder)).to(device))


def test_a_changed_transformers_reads_for_itself_with_a_warning(folder, device, monkeypatch):
    auto_class = save("decoder", folder)
    usual = tf.core_model_loading.spawn_materialize
    monkeypatch.setattr(tf.core_model_loading, "spawn_materialize", lambda *a, **k: usual(*a, **k))
    with pytest.warns(UserWarning, match="no checksums.*spawn_materialize"):
        load_both_ways(auto_class, folder, device)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"device": "cpu", "device_map": "cpu"}, hr.ArgumentError, "not both"),
        ({"device": "cuda:99"}, hr.NoDeviceError, None),
    ],
)
def test_a_bad_device_is_refused_before_any_file_is_read(folder, options, error, words):
    with pytest.raises(error, match=words):
        from_pretrained(tf.AutoModel, folder, **options)


def test_a_wrong_class_or_name_is_refused(folder):
    with pytest.raises(TypeError, match="not a model class"):
        from_pretrained(tf.AutoTokenizer, folder)
    with pytest.raises(TypeError, match="name must be"):
        from_pretrained(tf.AutoModel)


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


@pytest.mark.slow
def test_distilgpt2_is_the_usual_one(device):
    require_hub(REAL_MODEL)
    load_both_ways(tf.AutoModelForCausalLM, REAL_MODEL, device)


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


def test_into_only_warns_of_what_transformers_ignores(tmp_path):
    class Llama(tf.LlamaForCausalLM):
        _keys_to_ignore_on_load_unexpected = {r"^draft\."}  # noqa: RUF012

    source, module = (Llama(tf.LlamaConfig(**TEXT)) for _ in range(2))
    names = ["draft.weight", "model.layers.0.self_attn.rotary_emb.inv_freq", "old.position_ids"]
    hr.save(source.state_dict() | {name: torch.ones(2) for name in names}, tmp_path)
    with pytest.warns(UserWarning, match=", ".join(map(repr, names))):
        hr.load(tmp_path, into=module)
    torch.testing.assert_close(module.state_dict(), source.state_dict(), rtol=0, atol=0)
    with pytest.raises(hr.ArgumentError, match=r"no place for 'draft\.weight'\."):
        hr.load(tmp_path, into=tf.LlamaForCausalLM(module.config))
