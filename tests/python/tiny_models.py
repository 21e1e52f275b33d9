"""Tiny models of transformers, and what it takes for two of them to be the same."""

import json

import pytest
import torch
import transformers as tf
from patched import tensors_of

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEXT = {"vocab_size": 50, **SIZES}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 3}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
KINDS = {
    "decoder": (tf.AutoModelForCausalLM, "llama", TEXT | {"tie_word_embeddings": True}),
    "wide": (
        tf.AutoModelForCausalLM,
        "llama",
        TEXT | {"hidden_size": 64, "intermediate_size": 128},
    ),
    "encoder": (tf.AutoModelForMaskedLM, "bert", TEXT),
    "encoder-decoder": (tf.AutoModelForSeq2SeqLM, "t5", T5),
    "vision": (tf.AutoModelForImageClassification, "vit", SIZES | {"image_size": 32}),
    "experts": (tf.AutoModelForCausalLM, "mixtral", TEXT | EXPERTS),
}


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
        return model(
            **{key: value.to(next(model.parameters()).device) for key, value in inputs.items()}
        )[0]


def assert_same(ours, theirs):
    assert traits_of(ours) == traits_of(theirs)
    torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), rtol=0, atol=0)
    assert torch.equal(output_of(ours), output_of(theirs))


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


def save_adapter(auto_class, base, folder):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(auto_class.from_pretrained(str(base)), lora).save_pretrained(folder)


def into_hub_cache(cache, name="someone/tiny"):
    """The folder of a repository's main branch, and the options that find it there."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit, {"cache_dir": cache, "local_files_only": True}
