"""vLLM's own models and loaders, on each of two ranks. test_vllm.py starts these.

The reference is always vLLM's default loader. Without vLLM's kernels, no model can generate.
"""

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import vllm.distributed
from processes import open_files
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from web import Web

import headrace as hr

RANK = int(os.environ["RANK"])
FOLDER = Path(os.environ["RANKS_FOLDER"])
REAL_MODEL = os.environ["RANKS_MODEL"]

WIDTH, HIDDEN, WORDS, EXPERTS = 64, 256, 250, 4  # vLLM pads the vocabulary to 256.
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "vocab_size": WORDS,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
CLASSES = {"llama": "LlamaForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
CLASSES |= {"gpt2": "GPT2LMHeadModel", "mamba2": "Mamba2ForCausalLM"}

formats = pytest.mark.parametrize("compress", [False, True], ids=["plain", "compressed"])


def random_tensors(shapes, seed=0, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(it, generator=generator).to(dtype) for name, it in shapes.items()}


def in_layers(shapes):
    return {name.format(n): shape for n in range(2) for name, shape in shapes.items()}


def mlp(start):
    shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    return {f"{start}.{name}_proj": shape for name, shape in shapes.items()}


def decoder(more, **options):
    layer = {f"self_attn.{it}_proj": (WIDTH if it in "qo" else 32, WIDTH) for it in "qkvo"}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)} | more
    shapes = in_layers({f"model.layers.{{}}.{name}": shape for name, shape in layer.items()})
    shapes |= {"model.embed_tokens": (WORDS, WIDTH), "lm_head": (WORDS, WIDTH)}
    shapes["model.norm"] = (WIDTH,)
    return random_tensors({f"{name}.weight": shape for name, shape in shapes.items()}, **options)


def llama(seed=0, **config):
    return SIZES | {"model_type": "llama"} | config, decoder(mlp("mlp"), seed=seed)


def moe(seed=0):
    more = {"self_attn.q_norm": (16,), "self_attn.k_norm": (16,), "mlp.gate": (EXPERTS, WIDTH)}
    for expert in range(EXPERTS):
        more |= mlp(f"mlp.experts.{expert}")
    config = {"model_type": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": 2}
    return SIZES | config | {"moe_intermediate_size": HIDDEN}, decoder(more, seed=seed)


def gpt2():
    """vLLM transposes its matrices."""
    matrices = {"attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    matrices |= {"mlp.c_fc": (WIDTH, HIDDEN), "mlp.c_proj": (HIDDEN, WIDTH)}
    layer = matrices | {"ln_1": (WIDTH,), "ln_2": (WIDTH,)}
    weights = in_layers({f"h.{{}}.{name}": it for name, it in layer.items()}) | {"ln_f": (WIDTH,)}
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in weights.items()}
    shapes |= {"wte.weight": (WORDS, WIDTH), "wpe.weight": (64, WIDTH)}
    config = {"model_type": "gpt2", "n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 64}
    config["activation_function"] = "relu"  # The usual one is a kernel of vLLM's.
    return config | {"vocab_size": WORDS, "dtype": "bfloat16"}, random_tensors(shapes)


def mamba():
    """vLLM computes a parameter from the values of `A_log`."""
    inner, heads, state = 2 * WIDTH, 8, 2 * 2 * 16
    mixer = dict.fromkeys(["A_log", "D", "dt_bias"], (heads,)) | {"norm.weight": (inner,)}
    mixer |= {"conv1d.weight": (inner + state, 1, 4), "conv1d.bias": (inner + state,)}
    mixer |= {"in_proj.weight": (2 * inner + state + heads, WIDTH)}
    mixer |= {"out_proj.weight": (WIDTH, inner)}
    layer = {f"mixer.{name}": shape for name, shape in mixer.items()} | {"norm.weight": (WIDTH,)}
    shapes = in_layers({f"backbone.layers.{{}}.{name}": it for name, it in layer.items()})
    shapes |= {"backbone.embeddings.weight": (WORDS, WIDTH), "backbone.norm_f.weight": (WIDTH,)}
    shapes["lm_head.weight"] = (WORDS, WIDTH)
    config = {"model_type": "mamba2", "hidden_size": WIDTH, "num_hidden_layers": 2}
    config |= {"num_heads": heads, "head_dim": 16, "n_groups": 2, "state_size": 16}
    return config | {"vocab_size": WORDS, "dtype": "bfloat16"}, random_tensors(shapes)


def int8_llama():
    """In the format of compressed-tensors, with a scale for each row and one for each input."""
    weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
    scheme = {"weights": weights, "input_activations": weights | {"strategy": "tensor"}}
    quantization = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    quantization["config_groups"] = {"all": scheme | {"targets": ["Linear"]}}
    config, tensors = llama(quantization_config=quantization | {"ignore": ["lm_head"]})
    for name in [name for name in tensors if "_proj" in name]:
        tensors[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True).float()
        tensors[name.replace("weight", "input_scale")] = tensors[name].max().float().reshape(1)
        tensors[name] = (tensors[name] * 25).to(torch.int8)
    return config, tensors


def save(config, tensors, compress=False):
    folder = Path(tempfile.mkdtemp(dir=FOLDER))
    config = config | {"architectures": [CLASSES[config["model_type"]]]}
    (folder / "config.json").write_text(json.dumps(config))
    if compress:
        hr.save(tensors, folder, compress=True, max_shard_size="200KB")
    elif tensors:
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(autouse=True, scope="module")
def _join_ranks():
    for module, name in CLASSES.items():  # Or vLLM would start a process to look at each.
        found = importlib.import_module(f"vllm.model_executor.models.{module}")
        ModelRegistry.register_model(name, getattr(found, name))
    torch.use_deterministic_algorithms(True)  # New memory then holds NaN, so a gap would show.
    with set_current_vllm_config(configure(save(*llama()), "auto")):
        store = (FOLDER / "store").as_uri()
        vllm.distributed.init_distributed_environment(2, RANK, store, RANK, "gloo")
    gc.freeze()  # vLLM collects several times in each load, which would take most of the time.


def configure(folder, load_format, weights=None, **options):
    """Making the arguments loads vLLM's plugins, as in any run."""
    options = {"tensor_parallel_size": 2, "enforce_eager": True} | options
    if weights is not None:
        options["model_loader_extra_config"] = {"weights": weights}
    arguments = EngineArgs(
        str(folder), load_format=load_format, skip_tokenizer_init=True, max_model_len=64, **options
    )
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        return arguments.create_engine_config()


@contextlib.contextmanager
def serving(folder, load_format="headrace", **options):
    config = configure(folder, load_format, **options)
    sizes = config.parallel_config
    with set_current_vllm_config(config):
        wanted = sizes.tensor_parallel_size, sizes.pipeline_parallel_size
        vllm.distributed.destroy_model_parallel()
        vllm.distributed.initialize_model_parallel(*wanted, backend="gloo")
        yield config


def filled(config):
    """The model as its loader leaves it, before vLLM's kernels repack the weights."""
    with mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"):
        return get_model(vllm_config=config)


def load(folder, load_format="headrace", **options):
    with serving(folder, load_format, **options) as config:
        return filled(config)


def assert_same(model, reference):
    ours, theirs = model.state_dict(), reference.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape), name
        bits = [it.reshape(-1).view(torch.uint8) for it in (tensor, theirs[name])]
        assert torch.equal(*bits), name
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()


def reports_of_equal_load(config, tensors, compress, **options):
    with hr.record() as reports:
        reference = load(save(config, tensors), "auto", **options)
    assert not reports
    folder = save(config, tensors, compress)
    with hr.record() as reports:
        model = load(folder, **options)
    assert_same(model, reference)
    return reports


def bytes_in(reports):
    return sum(report.bytes for report in reports)


def own_bytes(tensors, whole=("norm", ".gate.")):
    """A rank has half of each matrix, and 128 or 122 of the words."""

    def share(name, tensor):
        if tensor.shape[0] == WORDS:
            return tensor[128 * RANK : 128 * (RANK + 1)].nbytes
        return tensor.nbytes if any(part in name for part in whole) else tensor.nbytes // 2

    return sum(share(name, tensor) for name, tensor in tensors.items())


@formats
@pytest.mark.parametrize("model", [llama, moe])
def test_a_rank_reads_only_its_own_slices(model, compress):
    config, tensors = model()
    reports = reports_of_equal_load(config, tensors, compress)
    assert bytes_in(reports) == own_bytes(tensors)
    assert len(reports) <= 4  # vLLM's padding of the vocabulary comes between them.
    if not compress:
        assert sum(report.stored_bytes for report in reports) == own_bytes(tensors)


@formats
@pytest.mark.parametrize("filters", [False, True])
def test_with_expert_parallelism_a_rank_reads_only_its_own_experts(compress, filters):
    config, tensors = moe()
    options = {"enable_expert_parallel": True, "enable_ep_weight_filter": filters}
    reports = reports_of_equal_load(config, tensors, compress, **options)
    assert bytes_in(reports) == own_bytes(tensors)


@formats
def test_a_pipeline_stage_reads_only_its_own_layers(compress):
    config, tensors = llama()
    options = {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}
    reports = reports_of_equal_load(config, tensors, compress, **options)
    parts = [("embed_tokens", "layers.0."), ("layers.1.", "model.norm", "lm_head")][RANK]
    own = [it for name, it in tensors.items() if any(part in name for part in parts)]
    assert bytes_in(reports) == sum(tensor.nbytes for tensor in own)


@formats
@pytest.mark.parametrize("model", [gpt2, mamba, int8_llama])
def test_weights_that_are_transposed_transformed_or_quantised_are_vllms(model, compress):
    config, tensors = model()
    reports = reports_of_equal_load(config, tensors, compress)
    assert 0.45 < bytes_in(reports) / sum(tensor.nbytes for tensor in tensors.values()) < 0.6


def test_a_real_model_is_the_same_plain_and_compressed():
    options = {"hf_overrides": {"activation_function": "relu"}, "dtype": "bfloat16"}
    reference = load(REAL_MODEL, "auto", **options)
    for model in (REAL_MODEL, FOLDER / "compressed"):
        with hr.record() as reports:
            assert_same(load(model, **options), reference)
        own = sum(4 * parameter.numel() for parameter in reference.parameters())  # As float32.
        assert 0.99 < bytes_in(reports) / own <= 1


@formats
def test_weights_are_cast_as_vllm_casts_them(compress):
    config, tensors = llama()
    tensors["lm_head.weight"] *= 1e5  # These overflow.
    reports = reports_of_equal_load(config, tensors, compress, dtype="float16")
    assert bytes_in(reports) == own_bytes(tensors)


@formats
@pytest.mark.parametrize("stores_head", [False, True])
def test_a_stored_head_wins_over_the_configurations_tie(compress, stores_head):
    config, tensors = llama(tie_word_embeddings=True)
    if not stores_head:
        del tensors["lm_head.weight"]
    reports = reports_of_equal_load(config, tensors, compress)
    assert bytes_in(reports) == own_bytes(tensors)


@formats
def test_secondary_weights_come_from_their_own_folder(compress):
    config, tensors = llama()
    reference = load(save(config, tensors), "auto")
    head = save(config, {"weight": tensors.pop("lm_head.weight")}, compress)
    with serving(save(config, tensors, compress)) as served:
        source = get_model_loader(served.load_config).Source(str(head), None, prefix="lm_head.")
        with mock.patch.object(type(reference), "secondary_weights", [source], create=True):
            assert_same(filled(served), reference)


@formats
@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_waking_and_reloading_read_only_the_ranks_slices(compress, mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    monkeypatch.setattr(
        "vllm.model_executor.layers.linear.UnquantizedLinearMethod.process_weights_after_loading",
        lambda self, layer: None,
    )
    first, second = llama(seed=1), llama(seed=2)
    references = [load(save(*each), "auto") for each in (first, second)]
    paths = [None, str(save(*second, compress))]
    with serving(save(*first, compress)) as config:
        model = get_model(vllm_config=config)
        for parameter in model.parameters():  # A sleep of level 2 discards them.
            parameter.data.fill_(7)
        for path, reference in zip(paths, references, strict=True):
            with hr.record() as reports:
                reload_weights(config, model, None, path, is_checkpoint_format=True)
            assert_same(model, reference)
            # Layer by layer, vLLM holds back the last rank's embeddings, which have padding.
            if (mode, RANK) != ("layerwise", 1):
                assert bytes_in(reports) == own_bytes(first[1])


@formats
def test_other_callers_of_the_iterator_get_plain_whole_tensors(compress):
    config, tensors = llama()
    served = configure(save(config, tensors, compress), "headrace")
    weights = dict(get_model_loader(served.load_config).get_all_weights(served.model_config, None))
    assert {type(tensor) for tensor in weights.values()} == {torch.Tensor}
    torch.testing.assert_close(weights, tensors, rtol=0, atol=0)


@formats
def test_weights_from_a_url_serve_only_the_model_that_they_were_given_for(compress):
    (config, tensors), other = llama(), save(*llama(seed=1))
    reference, other_reference = load(save(config, tensors), "auto"), load(other, "auto")
    with Web() as web:
        url = web.put_folder(f"llama-{compress}", save(config, tensors, compress))
        with serving(save(config, {}), weights=url) as served, hr.record() as reports:
            model = filled(served)
        assert_same(model, reference)
        assert bytes_in(reports) == own_bytes(tensors)

        with serving(other, weights=url) as drafting:
            with pytest.raises(hr.ArgumentError, match="this process has given them to"):
                filled(drafting)
            get_model_loader(drafting.load_config).load_weights(model, drafting.model_config)
        assert_same(model, other_reference)


def test_files_that_only_vllm_accepts_are_left_to_it():
    config, tensors = llama()
    twice, pickled = save(config, tensors), save(config, {})
    safetensors.torch.save_file({"model.norm.weight": torch.ones(WIDTH)}, twice / "z.safetensors")
    torch.save(tensors, pickled / "pytorch_model.bin")
    for folder in (twice, pickled):
        assert_same(load(folder), load(folder, "auto"))


def test_a_compressed_model_whose_headers_vllm_needs_is_refused_by_name():
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}
    folder = save(*llama(quantization_config=gptq), compress=True)
    with pytest.raises(hr.UnsupportedError, match=f"{folder}.*gptq.*--decompress"):
        load(folder)
    config, tensors = llama()
    del config["dtype"]
    folder = save(config, {name: it.half() for name, it in tensors.items()}, compress=True)
    with pytest.raises(hr.UnsupportedError, match=f'{folder}.*"dtype": "float16"'):
        load(folder)


def test_bad_folders_and_options_are_refused_with_their_cause():
    config, tensors = llama(tie_word_embeddings=True)
    folder = save(config, tensors)
    headless = save(config, {name: it for name, it in tensors.items() if "head" not in name})
    with pytest.raises(hr.UnsupportedError, match="its own files have an lm_head"):
        load(folder, weights=str(headless))
    with pytest.raises(hr.ArgumentTypeError, match="must be a path or a URL, not int"):
        load(folder, weights=3)
    with pytest.raises(ValueError, match=r"Unexpected extra config keys.*weigths"):
        load(folder, model_loader_extra_config={"weigths": "a/"})
    hr.save(tensors, folder / "other.hrz")
    with pytest.raises(hr.FormatError, match=r"both 'model\.safetensors' and 'other\.hrz'"):
        load(folder)


def test_a_damaged_block_fails_the_load():
    folder = save(*llama(), compress=True)
    path = min(folder.glob("*.hrz"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises((hr.ChecksumError, hr.FormatError), match=path.name):
        load(folder)


@formats
def test_no_engine_or_file_outlives_a_load(compress):
    def threads():
        names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
        return sum(name.startswith("headrace") for name in names)

    folder = save(*llama(), compress)
    with serving(folder) as config:
        before, counters = threads(), hr.default_engine().counters()
        model = filled(config)
    assert (threads(), hr.default_engine().counters()) == (before, counters)
    assert not [path for path in open_files() if str(folder) in path]
    assert {type(it.data) for it in model.parameters()} == {torch.Tensor}


def test_the_benchmark_makes_the_reads_that_vllm_asks_for(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    suite = importlib.import_module("suites.vllm_rank")
    model = suite.Llama(FOLDER, layers=2, width=512, hidden=HIDDEN, words=1024)
    heads = {"num_attention_heads": suite.HEADS, "num_key_value_heads": suite.KEY_HEADS}
    config, _ = llama(hidden_size=model.width, vocab_size=model.words, **heads)
    model = dataclasses.replace(model, folder=save(config, dict(model.tensors("cpu"))))

    def described(read_spy, parameters):
        names = {it.untyped_storage().data_ptr(): name for name, it in parameters.items()}
        reads = [read for call in read_spy.call_args_list for read in call.args[1]]
        places = [(read.into.storage_offset(), read.into.stride()) for read in reads]
        owners = [names[read.into.untyped_storage().data_ptr()] for read in reads]
        return list(zip([(read.name, read.index) for read in reads], owners, places, strict=True))

    spy = mock.patch.object(hr.Model, "read", autospec=True, side_effect=hr.Model.read)
    with serving(model.folder) as served, spy as reads:
        group = vllm.distributed.get_tp_group()
        with mock.patch.multiple(group, world_size=suite.RANKS, rank_in_group=suite.RANK):
            asked = described(reads, dict(filled(served).named_parameters()))
    with spy as reads:
        suite.headrace(model, parameters := model.parameters("cpu"))
    assert described(reads, parameters) == asked
    assert len(asked) == 3 + 2 * 9
