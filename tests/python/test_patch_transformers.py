"""transformers and the libraries on top of it under `hr.patch()`, beside the same calls without."""

import gc
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as tf
from hrz_reference import wrap_folder
from machine import GPU, require_hub
from patched import both_ways, device_as_a_gpu, lazy_tensors_alive, size_of, traits_of
from safetensors.torch import load_file, save_file
from tiny_models import KINDS, edit_json, into_hub_cache, output_of, save, save_adapter, save_as_bin

import headrace as hr
from headrace._patch import read_queue, tally
from headrace._patch.lazy_tensor import LazyTensor

device = device_as_a_gpu

SHARDING = pytest.mark.parametrize("shard_size", ["1GB", "4KB"], ids=["single", "sharded"])
WEIGHTS = "model.safetensors"


def loading(model_class, folder, device, **options):
    return partial(model_class.from_pretrained, str(folder), device_map=device, **options)


@SHARDING
@pytest.mark.parametrize("kind", KINDS)
def test_each_weight_goes_through_the_engine_once(folder, device, kind, shard_size):
    auto_class = save(kind, folder, max_shard_size=shard_size)
    outcome = both_ways(loading(auto_class, folder, device))
    assert (outcome.bytes, outcome.reasons) == (size_of(outcome.theirs), [])
    assert torch.equal(output_of(outcome.ours), output_of(outcome.theirs))


def test_on_the_host_the_weights_stay_mapped(folder):
    auto_class = save("decoder", folder)
    assert both_ways(loading(auto_class, folder, None))[2:] == (0, [])
    assert both_ways(loading(auto_class, folder, "cpu", dtype="bfloat16"))[2:] == (0, [])


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float64])
def test_casts_round_and_overflow_as_in_pytorch(folder, device, stored):
    auto_class = save("encoder-decoder", folder, stored)  # It keeps some modules in float32.
    tensors = load_file(folder / WEIGHTS)
    tensors["shared.weight"][0, :3] = torch.tensor([1e5, 1 + 2**-11 + 2**-40, 3e-8], dtype=stored)
    save_file(tensors, folder / WEIGHTS)
    outcome = both_ways(loading(auto_class, folder, device, dtype="float16"))
    if stored == torch.float64:
        assert outcome[2:] == (0, ["only PyTorch does some of the casts"])
    else:
        assert outcome[2:] == (sum(it.nbytes for it in tensors.values()), [])


def test_a_new_head_gets_the_same_random_numbers(folder, device):
    save("encoder", folder)
    assert both_ways(loading(tf.AutoModelForSequenceClassification, folder, device)).bytes


@pytest.mark.parametrize("is_serial", [False, True])
def test_inference_mode_gives_the_usual_weights(folder, device, monkeypatch, is_serial):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", str(int(is_serial)))
    load = loading(save("decoder", folder), folder, device, dtype="float16")
    assert both_ways(torch.inference_mode()(load)).bytes


@pytest.mark.parametrize("sharded", [False, True], ids=["single", "sharded"])
def test_bin_files_go_through_the_engine(folder, device, sharded):
    save_as_bin(auto_class := save("decoder", folder), folder, sharded)
    outcome = both_ways(loading(auto_class, folder, device, use_safetensors=False))
    assert outcome.bytes >= size_of(outcome.theirs)


def test_a_transposed_tensor_of_a_bin_file_keeps_its_strides(folder, device):
    state = (auto_class := save("decoder", folder)).from_pretrained(folder).state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    torch.save(state | {name: state[name].T.contiguous().T}, folder / "pytorch_model.bin")
    outcome = both_ways(loading(auto_class, folder, device, use_safetensors=False))
    assert outcome.bytes
    assert not outcome.ours.get_parameter(name).is_contiguous()


@pytest.mark.parametrize("elsewhere", ["cpu", "disk"])
def test_a_model_may_lie_in_several_places(folder, device, elsewhere):
    places = {"bert.embeddings": device, "bert.encoder": elsewhere, "cls": device}
    auto_class = save("encoder", folder)
    outcome = both_ways(loading(auto_class, folder, places, offload_folder=folder / "offload"))
    assert outcome.bytes >= size_of(outcome.theirs.bert.embeddings)
    assert torch.equal(output_of(outcome.ours), output_of(outcome.theirs))


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_quantised_models_go_through_the_engine(folder, device, bits):
    pytest.importorskip("bitsandbytes")
    auto_class, config = save("wide", folder), tf.BitsAndBytesConfig(**{bits: True})
    outcome = both_ways(loading(auto_class, folder, device, quantization_config=config))
    assert outcome.bytes == sum(it.nbytes for it in load_file(folder / WEIGHTS).values())
    outcome.theirs.save_pretrained(saved := folder / "quantised")
    outcome = both_ways(loading(auto_class, saved, device))
    assert outcome.bytes >= size_of(outcome.theirs)
    assert torch.equal(output_of(outcome.ours), output_of(outcome.theirs))


def test_adapters_load_through_transformers_and_through_peft(folder, device):
    peft = pytest.importorskip("peft")

    auto_class = save("decoder", folder / "base")
    save_adapter(auto_class, folder / "base", adapter := folder / "adapter")
    outcome = both_ways(loading(auto_class, adapter, device))
    assert outcome.bytes == size_of(outcome.theirs)
    outcome = both_ways(loading(peft.AutoPeftModelForCausalLM, adapter, device))
    assert outcome.bytes >= size_of(auto_class.from_pretrained(folder / "base"))


def test_a_trainer_resumes_to_the_same_weights(folder, device):
    auto_class = save("decoder", folder)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (8, 5))]

    def train(output, **options):
        arguments = tf.TrainingArguments(
            folder / output, max_steps=2, save_steps=1, use_cpu=device == "cpu", report_to=[]
        )
        model = loading(auto_class, folder, device, attn_implementation="eager")()
        trainer = tf.Trainer(model, arguments, train_dataset=rows)
        trainer.train(**options)
        return trainer.model

    train("first")
    checkpoint = str(folder / "first" / "checkpoint-1")
    outcome = both_ways(partial(train, "second", resume_from_checkpoint=checkpoint))
    assert outcome.bytes >= size_of(outcome.theirs)


@pytest.mark.slow
def test_a_pipeline_of_distilgpt2_writes_the_same_text(device):
    require_hub(name := "distilbert/distilgpt2")
    texts = []

    def load():
        pipeline = tf.pipeline("text-generation", name, device_map=device)
        texts.append(pipeline("A river", max_new_tokens=3))
        return pipeline.model

    outcome = both_ways(load)
    assert outcome.bytes == size_of(outcome.theirs)
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_each_of_two_ranks_reads_only_its_slices(folder):
    for kind in ("wide", "experts"):
        save(kind, folder / kind)
    save("experts", folder / "fused", save_original_format=False)
    save("wide", folder / "compressed")
    wrap_folder(folder / "compressed")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [Path(__file__).with_name("tensor_parallel.py"), folder]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("equal") == 8


@SHARDING
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_compressed_model_loads_only_under_the_patch(folder, device, shard_size, variant):
    snapshot, hub = into_hub_cache(folder)
    for each in (folder / "plain", snapshot):
        auto_class = save(
            "experts", each, torch.bfloat16, max_shard_size=shard_size, variant=variant
        )
        edit_json(each / "config.json", dtype=None)
    wrap_folder(snapshot)
    plain = loading(auto_class, folder / "plain", device, variant=variant)
    for name, options in ((snapshot, {}), ("someone/tiny", hub)):
        compressed = loading(auto_class, name, device, variant=variant, **options)
        outcome = both_ways(plain, compressed)
        assert outcome.bytes == size_of(outcome.theirs)
        with pytest.raises(
            OSError, match=r"no file named|does not appear to have|couldn't connect"
        ):
            compressed()


@pytest.mark.skipif(not hasattr(tf.LlamaConfig, "extra_files"), reason="transformers is too old")
def test_a_head_in_a_file_of_its_own_is_found_when_compressed(folder, device, monkeypatch):
    monkeypatch.setattr(tf.LlamaConfig, "extra_files", ("head.safetensors", "absent.safetensors"))
    for each in (folder / "plain", folder / "compressed"):
        auto_class = save("wide", each)
        tensors = {name: it.clone() for name, it in load_file(each / WEIGHTS).items()}
        save_file({"lm_head.weight": tensors.pop("lm_head.weight")}, each / "head.safetensors")
        save_file(tensors, each / WEIGHTS)
    compressed = loading(auto_class, wrap_folder(folder / "compressed"), device)
    outcome = both_ways(loading(auto_class, folder / "plain", device), compressed)
    assert outcome.bytes == size_of(outcome.theirs)


def test_a_compressed_model_can_be_offloaded(folder, device):
    auto_class = save("encoder", folder)
    places = {"bert.embeddings": device, "bert.encoder": "disk", "cls": device}
    expected = output_of(loading(auto_class, folder, device)())
    hr.save(load_file(folder / WEIGHTS), folder, compress=True)
    with hr.patch():
        model = loading(auto_class, folder, places, offload_folder=folder / "offload")()
    assert torch.equal(output_of(model), expected)


def test_a_compressed_model_never_replaces_weights_that_transformers_finds(folder, device):
    save_as_bin(auto_class := save("decoder", folder), folder, sharded=False)
    load = loading(auto_class, folder, device)
    plain = traits_of(load())
    pickled = traits_of(loading(auto_class, folder, device, use_safetensors=False)())
    stale = {name: -it for name, it in load_file(folder / WEIGHTS).items()}
    hr.save(stale, folder / "stale.hrz")
    (folder / "stale.hrz").replace(folder / "model.hrz")
    with hr.patch():
        assert traits_of(load()) == plain
        (folder / WEIGHTS).unlink()
        assert traits_of(load()) == pickled
        model = loading(auto_class, folder, device, use_safetensors=True)()
    assert all(torch.equal(model.get_parameter(it).cpu(), stale[it]) for it in stale)


def test_bad_files_raise_the_usual_errors(folder, device):
    load = loading(save("decoder", folder), folder, device)
    content = (folder / WEIGHTS).read_bytes()
    for spoil in (
        lambda: edit_json(folder / "config.json", intermediate_size=25),
        lambda: (folder / WEIGHTS).write_bytes(content[:-9]),
        (folder / WEIGHTS).unlink,
    ):
        spoil()
        with pytest.raises(Exception) as usual:  # noqa: PT011
            load()
        with hr.patch(), pytest.raises(usual.type) as ours:
            load()
        assert str(ours.value) == str(usual.value)


def test_damage_is_found_and_leaves_nothing_behind(folder, device, monkeypatch):
    monkeypatch.setattr(read_queue, "BATCH", 2000)
    load = loading(save("experts", folder), folder, device)
    gc.collect()
    with hr.patch():
        load()
        assert not lazy_tensors_alive()
        hr.save(stored := hr.load(folder, framework="torch"), path := folder / WEIGHTS)
        victim = stored["lm_head.weight"].numpy().tobytes()
        path.write_bytes(path.read_bytes().replace(victim, bytes(len(victim))))
        with pytest.raises(hr.ChecksumError, match="lm_head"):
            load()
    gc.collect()  # The traceback held transformers' frames.
    assert not lazy_tensors_alive()


def test_a_read_that_fails_is_left_to_transformers(folder, device, monkeypatch):
    def refuse(*_):
        raise hr.UnsupportedError("no")

    monkeypatch.setattr(read_queue, "plan_reads", refuse)
    outcome = both_ways(loading(save("experts", folder), folder, device))
    assert outcome[2:] == (0, ["a read raised UnsupportedError"])


@pytest.mark.parametrize("is_serial", [False, True])
def test_reads_come_in_batches_and_only_so_far_ahead(folder, device, monkeypatch, is_serial):
    monkeypatch.setattr(read_queue, "BATCH", batch := 4000)
    monkeypatch.setattr(read_queue, "AHEAD", ahead := 6000)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", str(int(is_serial)))
    auto_class, held = save("decoder", folder), [0]
    allocate, take = LazyTensor.allocate, read_queue.ReadQueue.take

    def allocating(lazy, device):
        held.append(held[-1] + lazy.nbytes)
        return allocate(lazy, device)

    def taking(queue, request):
        tensor = take(queue, request)
        held.append(held[-1] - tensor.nbytes)
        return tensor

    monkeypatch.setattr(LazyTensor, "allocate", allocating)
    monkeypatch.setattr(read_queue.ReadQueue, "take", taking)
    with hr.patch(), hr.record() as reports:
        largest = max(it.nbytes for it in loading(auto_class, folder, device)().parameters())
    if is_serial:
        assert max(held) == largest
    else:
        assert ahead < max(held) <= ahead + batch + 2 * largest < sum(it.bytes for it in reports)
        assert all(report.bytes >= batch for report in reports[:-1])


def test_a_changed_transformers_is_left_alone(folder, device, monkeypatch):
    usual = tf.core_model_loading.spawn_materialize
    monkeypatch.setattr(tf.core_model_loading, "spawn_materialize", lambda *a, **k: usual(*a, **k))
    outcome = both_ways(loading(save("decoder", folder), folder, device))
    assert outcome[2:] == (0, ["this version's spawn_materialize has other parameters"])


def test_the_tally_has_the_bytes(folder, device):
    load = loading(save("decoder", folder), folder, device)
    tally.take()
    with hr.patch():
        model = load()
    assert tally.take()[0]["from_pretrained"][0] == size_of(model)


@pytest.mark.real_gpu
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_gpus_peak_memory_is_no_higher(folder, kind):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
    with torch.device(GPU):
        config = tf.AutoConfig.for_model(kind, **sizes)
        tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

    def peak():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        tf.AutoModelForCausalLM.from_pretrained(folder, device_map=GPU)
        return torch.cuda.max_memory_allocated()

    usual = peak()
    with hr.patch():
        assert peak() <= 1.01 * usual
