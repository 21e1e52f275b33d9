"""diffusers under `hr.patch()`, beside the same calls without it."""

import gc
from functools import partial

import pytest
import torch
import transformers as tf
from hrz_reference import wrap_folder
from patched import both_ways, device_as_a_gpu, lazy_tensors_alive, size_of
from tiny_models import edit_json, into_hub_cache

import headrace as hr

diffusers = pytest.importorskip("diffusers")
UNet = diffusers.UNet2DModel

device = device_as_a_gpu

SHARDING = pytest.mark.parametrize("shard_size", ["1GB", "9KB"], ids=["single", "sharded"])


def loading(*arguments, **options):
    """Unlike a partial of the bound method, this finds the method once the patch is in force."""
    return lambda: UNet.from_pretrained(*arguments, **options)


def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet(8, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def pipeline():
    """It has models of diffusers and of transformers."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = unet()
    text = tf.CLIPTextModel(tf.CLIPTextConfig(vocab_size=9, num_attention_heads=1, **sizes))
    return Pipeline(model, text)


class Pipeline(diffusers.DiffusionPipeline):
    def __init__(self, unet, text_encoder):
        super().__init__()
        self.register_modules(unet=unet, text_encoder=text_encoder)


def models_of_pipeline(name, device, **options):
    loaded = Pipeline.from_pretrained(name, device_map=device.partition(":")[0], **options)
    return torch.nn.ModuleDict(loaded.components)


@SHARDING
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_each_weight_goes_through_the_engine_once(folder, device, shard_size, dtype):
    unet().half().save_pretrained(folder, max_shard_size=shard_size)
    gc.collect()
    outcome = both_ways(loading(folder, device_map=device, torch_dtype=dtype))
    assert outcome[2:] == (2 * outcome.theirs.num_parameters(), [])
    assert not lazy_tensors_alive()


def test_inference_mode_gives_the_usual_weights(folder, device):
    unet().save_pretrained(folder)
    assert both_ways(torch.inference_mode()(loading(folder, device_map=device))).bytes


def test_on_the_host_the_weights_stay_mapped(folder):
    unet().save_pretrained(folder)
    assert both_ways(loading(folder))[2:] == (0, [])


def test_a_bin_file_goes_through_the_engine(folder, device):
    unet().save_pretrained(folder, safe_serialization=False)
    outcome = both_ways(loading(str(folder), device_map=device))
    assert outcome.bytes == size_of(outcome.theirs)


def test_shards_may_load_on_diffusers_own_threads(folder, device, monkeypatch):
    monkeypatch.setattr(diffusers.models.modeling_utils, "HF_ENABLE_PARALLEL_LOADING", True)
    unet().save_pretrained(folder, max_shard_size="9KB")
    outcome = both_ways(loading(folder, device_map=device))
    assert outcome.bytes == size_of(outcome.theirs)


def test_a_part_may_be_offloaded_to_the_disk(folder, device):
    (model := unet()).save_pretrained(folder)
    places = {name: device for name, _ in model.named_children()} | {"mid_block": "disk"}
    load = loading(folder, device_map=places, offload_folder=folder / "disk")
    outcome = both_ways(load)
    image = torch.randn(1, 3, 8, 8, device=device)
    assert torch.equal(outcome.ours(image, 1).sample, outcome.theirs(image, 1).sample)


def test_a_quantiser_gets_real_tensors(folder, device, monkeypatch):
    pytest.importorskip("bitsandbytes")
    # It insists on a GPU, although bitsandbytes quantises on the host too.
    quantiser = "diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer"
    monkeypatch.setattr(f"{quantiser}.validate_environment", lambda *_, **__: None)
    for each in ("plain", "compressed"):
        unet().save_pretrained(folder / each)
    config = diffusers.BitsAndBytesConfig(load_in_4bit=True)
    load = partial(loading, device_map=device, quantization_config=config)
    outcome = both_ways(load(folder / "plain"), load(wrap_folder(folder / "compressed")))
    assert outcome.reasons == ["diffusers' quantisers place the weights"]


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_models_own_code_gets_real_tensors(folder, device, is_compressed):
    seen = set()

    class Reading(UNet):
        @classmethod
        def from_config(cls, *arguments, **options):
            (path,) = folder.glob("diffusion_pytorch_model.*")
            seen.update(
                map(type, diffusers.models.modeling_utils.load_state_dict(str(path)).values())
            )
            return super().from_config(*arguments, **options)

    class Renaming(UNet):
        def _fix_state_dict_keys_on_load(self, state_dict):
            seen.update(map(type, state_dict.values()))

    unet().save_pretrained(folder)
    if is_compressed:
        wrap_folder(folder)
    with hr.patch():
        for model_class in (Reading, Renaming):
            model_class.from_pretrained(folder, device_map=device)
    assert seen == {torch.Tensor}


def test_a_wrong_shape_raises_the_usual_error(folder, device):
    unet().save_pretrained(folder)
    edit_json(folder / "config.json", out_channels=4)
    with pytest.raises(ValueError, match="expected shape") as usual:
        UNet.from_pretrained(folder, device_map=device)
    with hr.patch(), pytest.raises(ValueError, match="expected shape") as ours:
        UNet.from_pretrained(folder, device_map=device)
    assert str(ours.value) == str(usual.value)


@SHARDING
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_compressed_model_loads_only_under_the_patch(folder, device, shard_size, variant):
    snapshot, hub = into_hub_cache(folder)
    for each in (folder / "plain", snapshot):
        unet().save_pretrained(each / "unet", max_shard_size=shard_size, variant=variant)
    wrap_folder(snapshot)
    load = partial(loading, subfolder="unet", variant=variant)
    for name, options, usual in (
        (snapshot, {}, {"device_map": device}),
        (snapshot, {}, {"low_cpu_mem_usage": False}),
        ("someone/tiny", hub, {"device_map": device}),
    ):
        compressed = load(name, **options, **usual)
        outcome = both_ways(load(folder / "plain", **usual), compressed)
        assert outcome.bytes == size_of(outcome.theirs)
        with pytest.raises(OSError, match=r"no file named|does not appear to have"):
            compressed()


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_compressed_model_never_replaces_a_bin_file_that_diffusers_finds(folder, variant):
    (model := unet()).save_pretrained(folder, variant=variant)
    wrap_folder(folder)
    model.conv_in.bias.data += 1
    model.save_pretrained(folder, variant=variant, safe_serialization=False)
    with hr.patch():
        for use_safetensors in (None, True):
            loaded = UNet.from_pretrained(folder, variant=variant, use_safetensors=use_safetensors)
            assert torch.equal(loaded.conv_in.bias, model.conv_in.bias) == (not use_safetensors)


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipeline_loads_plain_and_compressed(folder, device, variant):
    snapshot, hub = into_hub_cache(folder)
    for each in (folder / "plain", snapshot):
        pipeline().save_pretrained(each, variant=variant, max_shard_size="9KB")
    wrap_folder(snapshot)
    load = partial(models_of_pipeline, device=device, variant=variant)
    for name, options in ((folder / "plain", {}), (snapshot, {}), ("someone/tiny", hub)):
        outcome = both_ways(partial(load, folder / "plain"), partial(load, name, **options))
        assert outcome.bytes == size_of(outcome.theirs)
