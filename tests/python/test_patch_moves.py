"""Libraries that load a model on the host and then move it, with and without `hr.patch()`."""

import pytest
import torch
import transformers as tf
from machine import GPU, require_hub
from patched import both_ways, size_of
from safetensors.torch import save_file

from headrace._patch import copy_queue, module_copies

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}


@pytest.fixture(params=["cpu:0", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def there(request, monkeypatch):
    """Without a GPU, "cpu:0" stands in for one: PyTorch copies a tensor that is sent there."""
    monkeypatch.setattr(module_copies, "_WORTH_STARTING", 1 << 20)
    monkeypatch.setattr(module_copies, "_WORTH_QUEUING", 0)
    if request.param != GPU:
        monkeypatch.setattr(module_copies, "crosses_pcie", lambda *types: types == ("cpu", "cpu"))
    return request.param


def moved_both_ways(load):
    outcome = both_ways(load)
    assert outcome.bytes >= size_of(outcome.theirs), outcome.reasons
    return outcome


def test_a_model_of_transformers(folder, there):
    # PyTorch would copy a tied weight to "cpu:0" twice, since its device never equals that.
    config = tf.LlamaConfig(vocab_size=999, tie_word_embeddings=there == GPU, **SIZES)
    tf.LlamaForCausalLM(config).save_pretrained(folder)
    moved_both_ways(lambda: tf.AutoModelForCausalLM.from_pretrained(folder).to(there))


def test_a_model_of_diffusers(folder, there):
    diffusers = pytest.importorskip("diffusers")
    diffusers.AutoencoderKL(block_out_channels=[128]).save_pretrained(folder)
    moved_both_ways(lambda: diffusers.AutoencoderKL.from_pretrained(folder).to(there))


def test_a_local_model_of_timm(folder, there):
    timm = pytest.importorskip("timm")
    save_file(timm.create_model("resnet10t").state_dict(), path := folder / "model.safetensors")
    moved_both_ways(lambda: timm.create_model("resnet10t", checkpoint_path=str(path)).to(there))


def test_resnet18_of_timm(there):
    timm = pytest.importorskip("timm")
    require_hub(name := "timm/resnet18.a1_in1k")
    moved_both_ways(lambda: timm.create_model(f"hf_hub:{name}", pretrained=True).to(there))


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", None])
def test_sentence_transformers_gives_the_same_embedding(folder, there, name):
    library = pytest.importorskip("sentence_transformers")
    if name:
        require_hub(name)
    else:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "river"]
        tf.BertTokenizer(vocab={it: i for i, it in enumerate(words)}).save_pretrained(folder)
        tf.BertModel(tf.BertConfig(vocab_size=8192, **SIZES)).save_pretrained(folder)
    outcome = both_ways(lambda: library.SentenceTransformer(name or str(folder), device=there))
    # Version 6.3 has an `_apply` of its own, so its copies are not batched.
    large = [it.nbytes for it in outcome.theirs.parameters() if it.nbytes >= copy_queue.SMALL]
    assert outcome.bytes >= sum(large) > 0
    ours, theirs = (it.encode("A river", convert_to_tensor=True) for it in outcome[:2])
    assert torch.equal(ours, theirs)
