"""Models of transformers and diffusers under a memory limit, beside the same ones in memory."""

import pytest
import tiny_models
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from transformers import conversion_mapping
from transformers import core_model_loading as loading

import headrace as hr
from headrace.torch import offload
from headrace.torch._offload.weights import Part
from headrace.transformers import from_pretrained
from headrace.transformers._recording import RecordedTensor


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.real_gpu("transformers"))])
def on(request):
    return request.param


def smallest_limit(model):
    """About that of its largest layer, with each tensor rounded up as on a GPU."""
    layers = ([*it.parameters(recurse=False), *it.buffers(recurse=False)] for it in model.modules())
    return max(sum(tensor.nbytes + 512 for tensor in layer) for layer in layers)


def assert_streams_alike(ours, theirs):
    assert ours.offload.streamed
    assert tiny_models.traits_of(ours) == tiny_models.traits_of(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert torch.equal(tiny_models.output_of(ours), tiny_models.output_of(theirs))


@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_a_model_is_as_transformers_loads_it(folder, on, kind):
    auto_class = tiny_models.save(kind, folder, max_shard_size="20KB")
    theirs = auto_class.from_pretrained(folder).to(on)
    limit = smallest_limit(theirs)
    with hr.record() as reports:
        ours = from_pretrained(auto_class, folder, device=on, memory_limit=limit)
    # Only BERT has a tie that is stored twice, whose 200 bytes transformers compares.
    assert sum(report.bytes for report in reports) <= ours.offload.resident_bytes + 200
    assert_streams_alike(ours, theirs)


@pytest.mark.parametrize(("kind", "compress"), [("wide", True), ("experts", False)])
def test_generate_gives_the_same_scores(folder, on, kind, compress):
    auto_class = tiny_models.save(kind, folder, torch.float32)
    theirs = auto_class.from_pretrained(folder, dtype=torch.bfloat16).to(on)
    if compress:
        tensors = hr.load(folder)
        (folder / "model.safetensors").unlink()
        hr.save(tensors, folder, compress=True)
    limit = smallest_limit(theirs) * 3 // 2
    with torch.inference_mode():
        ours = from_pretrained(folder, device=on, memory_limit=limit, dtype=torch.bfloat16)
    assert ours.offload.streamed
    prompts = torch.randint(50, (2, 5), device=on)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    logits = [torch.stack(it.generate(prompts, **options).logits) for it in (ours, theirs)]
    assert torch.equal(*logits)


def test_a_tie_that_is_stored_twice_and_a_new_head_work(folder):
    auto_class = tiny_models.save("decoder", folder)
    theirs = auto_class.from_pretrained(folder)
    state = {name: tensor.clone() for name, tensor in theirs.state_dict().items()}
    hr.save(state, folder / "model.safetensors")
    ours = from_pretrained(folder, device="cpu", memory_limit=5000)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert_streams_alike(ours, theirs)

    classifier, info = from_pretrained(
        tf.LlamaForSequenceClassification,
        folder,
        device="cpu",
        memory_limit=5000,
        output_loading_info=True,
    )
    assert set(info["missing_keys"]) == {"score.weight"} <= classifier.offload.resident.keys()
    assert torch.equal(tiny_models.output_of(classifier.model), tiny_models.output_of(theirs.model))


def test_a_limit_works_under_the_patch(folder, on):
    auto_class = tiny_models.save("wide", folder)
    with hr.patch():
        ours = from_pretrained(folder, device=on, memory_limit=100_000).to(on)
    assert_streams_alike(ours, auto_class.from_pretrained(folder).to(on))


class Doubling(loading.ConversionOps):
    def convert(self, input_dict, target_patterns, **_):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: 2 * tensor}


def test_computed_weights_stay_if_they_fit_and_else_the_model_is_refused(folder, monkeypatch):
    auto_class = tiny_models.save("wide", folder)
    converter = loading.WeightConverter("up_proj.weight", "up_proj.weight", [Doubling()])
    conversion_mapping.get_checkpoint_conversion_mapping("llama")
    monkeypatch.setitem(
        conversion_mapping._checkpoint_conversion_mapping_cache, "llama", [converter]
    )
    ours = from_pretrained(folder, device="cpu", memory_limit=100_000)
    assert "model.layers.1.mlp.up_proj.weight" in ours.offload.resident
    assert_streams_alike(ours, auto_class.from_pretrained(folder))
    with pytest.raises(hr.UnsupportedError, match=rf"{folder.name}.*mul\(\) on 'model.layers"):
        from_pretrained(folder, device="cpu", memory_limit=50_000)


def test_what_cannot_stream_is_refused(folder):
    tiny_models.save("decoder", folder)
    with pytest.raises(hr.ArgumentError, match="the largest layer"):
        from_pretrained(folder, device="cpu", memory_limit=100)
    with pytest.raises(hr.ArgumentError, match="Give memory_limit"):
        from_pretrained(folder, host_limit="1GiB")
    with pytest.raises(hr.UnsupportedError, match="several devices"):
        from_pretrained(folder, device_map={"model": "cpu", "lm_head": "disk"}, memory_limit=9999)
    tiny_models.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(hr.UnsupportedError, match=rf"{folder.name}.*quantised"):
        from_pretrained(folder, memory_limit="1GiB")


STEPS = [
    lambda x, axis: x.transpose(0, axis).contiguous(),
    lambda x, axis: x.permute(*range(1, x.ndim), 0),
    lambda x, axis: x.chunk(2, axis)[-1],
    lambda x, axis: x.split([1, x.shape[axis] - 1], axis)[1] if x.shape[axis] > 1 else x,
    lambda x, axis: torch.cat([x, x.narrow(axis, 0, 1), x], axis),
    lambda x, axis: torch.stack([x, x], axis),
    lambda x, axis: x.select(axis, -1) if x.ndim > 1 else x,
    lambda x, axis: x.unsqueeze(axis).squeeze(0),
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 5)), max_size=5))
def test_recorded_parts_make_what_pytorch_computes(steps):
    stored = expected = torch.arange(60.0).view(3, 4, 5)
    recorded = RecordedTensor(stored.shape, stored.dtype, [Part.whole("x", stored.shape)], None)
    for step, axis in steps:
        recorded, expected = (step(each, axis % each.ndim) for each in (recorded, expected))
    made = torch.full(recorded.shape, -1.0)
    for part in recorded.parts:
        part.view_in(made).copy_(stored[part.slices])
    assert torch.equal(made, expected)


def test_a_pipeline_of_diffusers_gives_the_same_image(folder, on):
    import diffusers
    from accelerate import init_empty_weights

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(
        sample_size=8, block_out_channels=[8], norm_num_groups=2, **blocks
    ).eval()
    unet.save_pretrained(folder)
    with init_empty_weights():
        empty = diffusers.UNet2DModel.from_config(unet.config).eval()
    assert offload(empty, folder, device=on, memory_limit="12KiB").streamed

    def image_of(model):
        pipeline = diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).to(on)
        generator = torch.Generator().manual_seed(0)
        return pipeline(generator=generator, num_inference_steps=2, output_type="np").images

    assert (image_of(empty) == image_of(unet)).all()
