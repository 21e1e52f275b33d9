"""`from_pretrained` beside transformers' own, which gives every expected value."""

import sys

import pretrained
import pytest
import torch
import transformers as tf
from machine import GPU, HAS_REAL_GPU, require_hub
from pretrained import load_both_ways
from safetensors.torch import load_file, save_file
from tiny_models import (
    KINDS,
    TEXT,
    assert_same,
    edit_json,
    output_of,
    save,
    save_adapter,
    tensors_of,
)

import headrace as hr
from headrace._patch.lazy_tensor import LazyTensor
from headrace.transformers import from_pretrained

device = pretrained.device

REAL_MODEL = "distilbert/distilgpt2"


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"], ids=["single", "sharded"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_model_is_the_usual_one(folder, device, kind, shard_size):
    auto_class = save(kind, folder, max_shard_size=shard_size)
    assert (folder / "model.safetensors").exists() == (shard_size == "1GB")
    load_both_ways(auto_class, folder, device)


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


@pytest.mark.slow
def test_distilgpt2_is_the_usual_one(device):
    require_hub(REAL_MODEL)
    load_both_ways(tf.AutoModelForCausalLM, REAL_MODEL, device)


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
