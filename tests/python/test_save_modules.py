"""What a save keeps of modules and optimizers: shared layers, versions and strides."""

import copy
import json

import pytest
import safetensors.torch
import torch
import transformers
from machine import GPU
from torch import nn

import headrace as hr


def stored_names(folder):
    return safetensors.torch.load_file(folder / "model.safetensors").keys()


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


@pytest.fixture
def shared():
    layer = nn.Linear(2, 2, bias=False)
    return nn.Sequential(layer, layer)


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("form", [lambda it: it, lambda it: dict(it.state_dict())])
def test_a_shared_layer_is_stored_under_every_name_and_read_once(tmp_path, shared, form, limit):
    hr.save(form(shared), tmp_path, max_shard_size=limit)
    files = tmp_path.glob("*.safetensors")
    assert sum(len(safetensors.torch.load_file(file)) for file in files) == 2
    with hr.record() as reports:
        loaded = hr.load(tmp_path, framework="torch")
    assert loaded["0.weight"] is loaded["1.weight"]
    assert reports[0].bytes == 16
    assert hr.inspect(tmp_path).metadata == {"format": "pt"}


def test_it_is_stored_once_on_request_and_in_a_nested_checkpoint(tmp_path, shared):
    hr.save(shared, tmp_path, repeat_tied=False)
    safetensors.torch.load_model(shared, tmp_path / "model.safetensors")
    hr.save({"model": shared.state_dict()}, tmp_path)
    assert stored_names(tmp_path) == {"model.0.weight"}
    hr.save({"model": shared.state_dict()}, tmp_path, repeat_tied=True)
    assert stored_names(tmp_path) == {"model.0.weight", "model.1.weight"}
    state = hr.load(tmp_path)["model"]
    assert state["0.weight"] is state["1.weight"]


@pytest.mark.parametrize("is_declared", [True, False])
def test_transformers_loads_every_tie_whether_it_is_declared_or_not(tmp_path, is_declared):
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 1, "vocab_size": 16, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, tie_word_embeddings=is_declared)
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.weight = model.transformer.wte.weight
    model.transformer.h[1].mlp = model.transformer.h[0].mlp
    hr.save(model, tmp_path)
    config.save_pretrained(tmp_path)
    left_out = model.state_dict().keys() - stored_names(tmp_path)
    assert left_out == ({"lm_head.weight"} if is_declared else set())
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("save_file", [hr.save, safetensors.torch.save_file])
@pytest.mark.parametrize("limit", [None, 1])
def test_a_repeat_that_was_changed_since_is_its_own_tensor(tmp_path, shared, save_file, limit):
    hr.save(shared, tmp_path, max_shard_size=limit)
    file = max(tmp_path.glob("*.safetensors"))
    tensors = safetensors.torch.load_file(file) | {"1.weight": torch.zeros(2, 2)}
    save_file(tensors, file, metadata=metadata_of(file))
    loaded = hr.load(tmp_path, framework="torch")
    assert torch.equal(loaded["0.weight"], shared[0].weight)
    assert not loaded["1.weight"].any()


def test_a_state_dicts_metadata_is_kept(tmp_path):
    # Without its version, spectral_norm's state is taken for an older form.
    module = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    state = module.state_dict()
    hr.save(module, tmp_path / "flat")
    hr.save({"runs": [state]}, tmp_path / "nested")
    flat, nested = (hr.load(tmp_path / name, framework="torch") for name in ("flat", "nested"))
    assert flat._metadata == nested["runs"][0]._metadata == state._metadata
    assert state._metadata["0"]["spectral_norm"] == {"weight.version": 1}


def test_metadata_that_would_be_lost_is_refused(tmp_path):
    state = nn.Linear(1, 1).state_dict()
    state._metadata[""]["type"] = torch.ones(1)
    with pytest.raises(hr.ArgumentTypeError, match=r"\['_metadata'\]\[''\]\['type'\]"):
        hr.save(state, tmp_path)


def channels_last(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def test_dense_tensors_of_a_checkpoint_get_their_strides_back(tmp_path):
    shapes = [(2, 3, 4, 5), (4, 3, 1, 1), (4, 1, 3, 3), (1, 2, 3, 1)]
    tensors = [*(channels_last(*shape) for shape in shapes), torch.randn(2, 3).T, torch.ones(3, 1)]
    hr.save({"dense": tensors, "twin": tensors[0], "gaps": tensors[0][:, ::2]}, tmp_path)
    for dtype in (torch.float32, torch.float64):
        loaded = hr.load(tmp_path, framework="torch", dtype=dtype)
        assert [it.stride() for it in loaded["dense"]] == [it.stride() for it in tensors]
        assert [it.tolist() for it in loaded["dense"]] == [it.tolist() for it in tensors]
        assert loaded["twin"] is loaded["dense"][0]
        assert loaded["gaps"].is_contiguous()


def test_flat_models_slices_and_rewritten_files_are_in_c_order(tmp_path):
    path, weight = tmp_path / "m.safetensors", channels_last(2, 3, 4, 5)
    hr.save({"w": weight}, path)
    assert hr.load(path, framework="torch")["w"].is_contiguous()
    hr.save({"w": weight, "step": 1}, path)
    assert hr.load(path, framework="torch", slices={"w": slice(1)})["w"].is_contiguous()
    assert hr.load(path, framework="numpy")["w"].flags.c_contiguous
    safetensors.torch.save_file({"w": weight.contiguous()}, path, metadata_of(path))
    assert hr.load(path, framework="torch")["w"].is_contiguous()


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def test_fused_adamw_resumes_a_channels_last_run_exactly(tmp_path, device):
    def step(module, optimizer):
        module.weight.grad = module.weight.detach() * 2
        optimizer.step()

    module = nn.Conv2d(4, 4, 3, bias=False).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    step(module, optimizer)
    hr.save(optimizer, tmp_path)
    resumed = copy.deepcopy(module)
    resumed_optimizer = torch.optim.AdamW(resumed.parameters(), fused=True)
    resumed_optimizer.load_state_dict(hr.load(tmp_path, device="saved", framework="torch"))
    step(module, optimizer)
    step(resumed, resumed_optimizer)
    assert torch.equal(resumed.weight, module.weight)


@pytest.mark.parametrize(
    ("make", "version"),
    [
        (lambda: {"w": hr.empty((2,), "uint8", device=GPU)}, 1),
        (lambda: {"w": torch.ones(2), "modules": {"modules": 1}}, 1),
        (lambda: nn.Linear(2, 2), 2),
        (lambda: [({"model": nn.Linear(2, 2).state_dict()},)], 2),
        (lambda: [torch.ones(2, 3).T], 2),
    ],
)
def test_a_checkpoint_has_the_earliest_version_that_can_hold_it(tmp_path, make, version):
    hr.save(make(), tmp_path)
    entry = metadata_of(tmp_path / "model.safetensors")["headrace.checkpoint"]
    assert json.loads(entry)["version"] == version


def test_the_refusal_of_a_dtensor_names_a_remedy_that_works(tmp_path):
    from torch.distributed.tensor import DeviceMesh, DTensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        tensor = DTensor.from_local(torch.arange(3.0), DeviceMesh("cpu", [0]))
        with pytest.raises(hr.UnsupportedError, match=r"save its full_tensor\(\)"):
            hr.save({"w": tensor}, tmp_path)
        hr.save({"w": tensor.full_tensor()}, tmp_path)
    finally:
        torch.distributed.destroy_process_group()
    assert hr.load(tmp_path, framework="torch")["w"].tolist() == [0, 1, 2]
