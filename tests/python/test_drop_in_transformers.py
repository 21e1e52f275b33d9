"""`from_pretrained` beside transformers' own, which gives every expected value."""

import json
import sys

import pytest
import torch
import transformers as tf
from hrz_reference import wrap_folder
from machine import GPU, HAS_REAL_GPU, require_hub
from safetensors.torch import load_file, save_file

import headrace as hr
from headrace.transformers import from_pretrained

REAL_MODEL = "distilbert/distilgpt2"

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEXT = {"vocab_size": 50, **SIZES}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 3}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
KINDS = {
    "decoder": (tf.AutoModelForCausalLM, "llama", TEXT | {"tie_word_embeddings": True}),
    "encoder": (tf.AutoModelForMaskedLM, "bert", TEXT),
    "encoder-decoder": (tf.AutoModelForSeq2SeqLM, "t5", T5),
    "vision": (tf.AutoModelForImageClassification, "vit", SIZES | {"image_size": 32}),
    "experts": (tf.AutoModelForCausalLM, "mixtral", TEXT | EXPERTS),
}


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def device(request):
    return request.param


def save(kind, folder, dtype=torch.float32, **options):
    """Gives the auto class. No weight keeps its initial value, which would hide a missed one."""
    auto_class, model_type, sizes = KINDS[kind]
    torch.manual_seed(0)
    model = auto_class.from_config(tf.AutoConfig.for_model(model_type, **sizes))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    model.to(dtype).save_pretrained(folder, **options)
    return auto_class


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tensors_of(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def traits_of(model):
    parts = [part for part in model.modules() if isinstance(part, tf.PreTrainedModel)]
    return {
        "classes": [(type(part), part.training) for part in model.modules()],
        "names": [(part.name_or_path, part.config.name_or_path) for part in parts],
        "attention": [part.config._attn_implementation for part in parts],
        "config": model.config.to_dict(),
        "generation": model.can_generate() and model.generation_config.to_dict(),
        "untied": [(name, each.requires_grad) for name, each in model.named_parameters()],
    }


def output_of(model):
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, 32, 32)}
    else:
        inputs = {"input_ids": torch.randint(50, (1, 5))}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model(**{key: value.to(model.device) for key, value in inputs.items()})[0]


def assert_same(ours, theirs):
    assert traits_of(ours) == traits_of(theirs)
    torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), rtol=0, atol=0)
    assert torch.equal(output_of(ours), output_of(theirs))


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
    with pytest.warns(UserWarning, match="without 'model.rotary_emb.inv_freq'"):
        load_both_ways(auto_class, folder, "cpu")


def test_each_weight_is_read_once_into_the_memory_that_the_model_keeps(folder, device, monkeypatch):
    auto_class = save("decoder", folder)
    filled, start = set(), hr._models.loader.Loader.start

    def watched_start(*arguments):
        tensors, transfer = start(*arguments)
        filled.update(tensor.data_ptr() for tensor in tensors)
        return tensors, transfer

    monkeypatch.setattr(hr._models.loader.Loader, "start", watched_start)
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
    monkeypatch.setattr("headrace.transformers._arguments.transformers.__version__", "4.57.1")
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
    with pytest.raises(FileNotFoundError, match=r"neither model\.safetensors"):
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
    with pytest.raises(hr.FormatError, match="outside"):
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


def test_an_automatic_device_map_needs_one_gpu_or_none(folder, monkeypatch):
    save("decoder", folder)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(HAS_REAL_GPU))
    assert str(from_pretrained(folder, device_map="auto").device) == (
        GPU if HAS_REAL_GPU else "cpu"
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(hr.UnsupportedError, match="not one device"):
        from_pretrained(folder, device_map="auto")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"quantization_config": {"load_in_4bit": True}}, hr.UnsupportedError, "quantisation"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, hr.UnsupportedError, "not one device"),
        ({"device_map": {"": "disk"}}, hr.UnsupportedError, "not one device"),
        ({"tp_plan": "auto"}, hr.UnsupportedError, "several devices"),
        ({"device": "cpu", "device_map": "cpu"}, hr.ArgumentError, "not both"),
        ({"device": "cuda:99"}, hr.NoDeviceError, None),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_file_is_read(folder, options, error, words):
    with pytest.raises(error, match=words):
        from_pretrained(tf.AutoModel, folder, **options)


def test_a_wrong_class_or_name_is_refused(folder):
    class Peculiar(tf.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, name): ...

    save("decoder", folder)
    with pytest.raises(hr.UnsupportedError, match="Peculiar"):
        from_pretrained(Peculiar, folder)
    with pytest.raises(TypeError, match="not a model class"):
        from_pretrained(tf.AutoTokenizer, folder)
    with pytest.raises(TypeError, match="name must be"):
        from_pretrained(tf.AutoModel)


def save_as_bin(auto_class, folder, sharded):
    """Gives the model other values than its safetensors have."""
    state = auto_class.from_pretrained(folder).state_dict()
    for tensor in state.values():
        tensor.add_(1)
    if not sharded:
        return torch.save(state, folder / "pytorch_model.bin")
    files = {name: f"pytorch_model-0000{1 + ('layers.1' in name)}-of-00002.bin" for name in state}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    return (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("sharded", [False, True], ids=["single", "sharded"])
def test_bin_files_load_where_transformers_takes_them(folder, device, sharded):
    auto_class = save("decoder", folder)
    save_as_bin(auto_class, folder, sharded)
    load_both_ways(auto_class, folder, device)
    load_both_ways(auto_class, folder, device, use_safetensors=False)
    (folder / "model.safetensors").unlink()
    load_both_ways(auto_class, folder, device)
    with pytest.raises(FileNotFoundError, match="found neither"):
        from_pretrained(auto_class, folder, use_safetensors=True)


def test_quantised_models_are_refused(folder):
    save("decoder", folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(hr.UnsupportedError, match="quantisation"):
        from_pretrained(folder)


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
