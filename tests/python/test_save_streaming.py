"""Saves that never hold the whole model: from an iterator, and by `headrace convert`."""

import json
import subprocess
import weakref

import numpy as np
import pytest
import torch
from processes import HEADRACE
from safetensors.numpy import load_file

import headrace as hr

ARRAYS = {
    "odd": np.arange(3, dtype=np.uint8),
    "empty": np.zeros((0, 2)),
    "turned": np.arange(600.0).reshape(20, 30).T,
    "scalar": np.array(7),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def headrace(*arguments):
    return subprocess.run([HEADRACE, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("name", "limit"), [("", 100), ("", None), ("a.npz", None)])
def test_an_iterator_gives_the_files_of_a_dict(tmp_path, name, limit):
    for folder, tensors in {"dict": ARRAYS, "iterator": iter(ARRAYS.items())}.items():
        (tmp_path / folder).mkdir()
        hr.save(
            tensors,
            tmp_path / folder / name,
            max_shard_size=limit,
            metadata=None if name else {"a": "b"},
        )
    assert contents(tmp_path / "iterator") == contents(tmp_path / "dict")


def test_a_tensor_is_written_and_dropped_before_the_next_is_made(tmp_path):
    count, earlier = (17 << 20) // 8 + 1, []  # The second lies in two batches.

    def make(name):
        assert not any(reference() is not None for reference in earlier)
        array = np.arange(count) + len(earlier)
        earlier.append(weakref.ref(array))
        return name, array

    report = hr.save(map(make, "ab"), tmp_path / "new/model")
    assert report.bytes == 2 * 8 * count
    assert np.array_equal(
        hr.load(tmp_path / "new/model", framework="numpy", device="cpu")["b"], np.arange(count) + 1
    )
    assert np.array_equal(
        load_file(tmp_path / "new/model/model.safetensors")["a"], np.arange(count)
    )


def test_an_iterator_may_yield_tensors_on_any_device(tmp_path, device):
    hr.save(((name, hr.to_device(it, device)) for name, it in ARRAYS.items()), tmp_path)
    assert np.array_equal(load_file(tmp_path / "model.safetensors")["turned"], ARRAYS["turned"])


@pytest.mark.parametrize(
    ("last", "error", "words"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: ("a", np.ones(1)), ValueError, "'a' is given twice"),
        (lambda: np.ones(2), TypeError, "a pair of a name and a tensor"),
        (lambda: ("b", np.array(["text"])), hr.UnsupportedError, "safetensors lacks"),
    ],
)
def test_a_failed_iterator_leaves_the_previous_model(tmp_path, last, error, words):
    def pairs():
        yield "a", np.ones(4)
        yield last()
        pytest.fail("the save went on")

    hr.save(ARRAYS, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(error, match=words):
        hr.save(pairs(), tmp_path)
    assert contents(tmp_path) == before


def test_an_iterator_that_is_used_up_leaves_the_previous_model(tmp_path):
    pairs = iter(ARRAYS.items())
    hr.save(pairs, tmp_path)
    with pytest.raises(hr.ArgumentError, match="yields no tensor"):
        hr.save(pairs, tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == ARRAYS.keys()


def test_a_format_saves_under_any_name(tmp_path):
    with pytest.raises(ValueError, match="set the format to safetensors"):
        hr.save(ARRAYS, tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="no format 'pickle'"):
        hr.save(ARRAYS, tmp_path / "last.ckpt", format="pickle")
    hr.save({"epoch": 3, "state_dict": ARRAYS}, tmp_path / "last.ckpt", format="safetensors")
    hr.save_async(ARRAYS, tmp_path / "bare", format="safetensors").wait()
    hr.save(ARRAYS.items(), tmp_path / "pairs.pt", format="safetensors")
    assert hr.load(tmp_path / "last.ckpt", device="cpu")["epoch"] == 3
    assert load_file(tmp_path / "last.ckpt")["state_dict.scalar"] == 7
    assert load_file(tmp_path / "bare")["scalar"] == load_file(tmp_path / "pairs.pt")["scalar"] == 7


@pytest.mark.parametrize("save", [hr.save, torch.save])
def test_convert_keeps_structure_and_ties(tmp_path, save):
    weight = torch.arange(6.0).reshape(2, 3)
    source = tmp_path / ("in.pt" if save is torch.save else "in.safetensors")
    save({"step": (3, "x"), "model": {"a": weight, "b": weight, "c": weight.T}}, source)
    assert headrace("convert", source, tmp_path / "out", "--dtype", "bfloat16").returncode == 0
    state = hr.load(tmp_path / "out", framework="torch", device="cpu")
    assert state["step"] == (3, "x")
    assert state["model"]["a"] is state["model"]["b"]
    assert torch.equal(state["model"]["c"], weight.T.bfloat16())

    assert headrace("convert", source, tmp_path / "part", "--prefix", "model").returncode == 0
    assert load_file(tmp_path / "part/model.safetensors").keys() == {"a", "b", "c"}
    part = hr.load(tmp_path / "part", framework="torch", device="cpu")
    assert part["a"] is part["b"]
    assert torch.equal(part["a"], weight)


def test_a_foreign_object_needs_a_prefix(tmp_path):
    source, out = tmp_path / "last.ckpt", tmp_path / "out.safetensors"
    torch.save({"state_dict": {"w": torch.ones(2)}, "layer": torch.nn.Linear(1, 1)}, source)
    other = tmp_path / "other.ckpt"
    torch.save({"state_dict": {"w": torch.ones(2)}, "layer": torch.nn.Linear(1, 1)}, other)
    for arguments, status in [(("convert", source, out), 1), (("diff", source, other), 2)]:
        result = headrace(*arguments)
        assert result.returncode == status
        assert "Linear" in result.stderr
        assert "--prefix" in result.stderr
    for command in ("convert", "diff"):
        result = headrace(command, source, out, "--prefix", "state_dict")
        assert (result.returncode, result.stderr) == (0, "")
    assert load_file(out)["w"].tolist() == [1, 1]


def test_numpy_arrays_in_a_pytorch_file_are_never_passed_over_in_silence(tmp_path):
    mixed, other, whole = tmp_path / "mixed.pt", tmp_path / "other.pt", tmp_path / "whole"
    torch.save({"model": {"w": torch.ones(2), "mean": np.ones(2)}, "step": 1}, mixed)
    torch.save({"model": {"w": torch.ones(2), "mean": np.array([1.0, 2])}, "step": 1}, other)
    assert headrace("convert", mixed, whole).returncode == 0
    assert hr.load(whole)["model"]["mean"].tolist() == [1, 1]
    assert headrace("diff", mixed, whole).returncode == 0
    for flags, name in [((), "model.mean "), (("--prefix", "model"), "mean ")]:
        result = headrace("diff", whole, other, *flags)
        assert result.returncode == 1
        assert result.stdout.startswith(name)
    result = headrace("convert", mixed, tmp_path / "part", "--prefix", "model")
    assert result.returncode == 0
    assert result.stderr.endswith("values that are no tensors: 'mean'\n")


def test_files_with_a_foreign_object_are_equal_if_their_bytes_are(tmp_path):
    torch.save({"w": torch.ones(2), "steps": range(3)}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes((tmp_path / "a.pt").read_bytes())
    assert headrace("diff", tmp_path / "a.pt", tmp_path / "b.pt").returncode == 0


def test_diff_compares_plain_values_whichever_library_saved_them(tmp_path):
    same = {
        "numbers": [0.1, 1e-320, float("nan"), float("-inf"), 2**53, -(2**70), 1 + 2.5j, True],
        "others": (None, "é😀", b"bytes", torch.bfloat16, torch.Size([2]), {3, 20, "a"}, {}),
        "state": {0: {"mean": torch.ones(2)}, (1, "x"): 2},
    }
    first = same | {"step": 1, "groups": [{"lr": 1e-3, "betas": (0.9, 0.99)}], "one": 1}
    second = same | {"step": 2, "groups": [{"lr": 5e-4, "betas": [0.9, 0.99]}], "one": 1.0, "n": 0}
    a, b = tmp_path / "a.pt", tmp_path / "b"
    torch.save(first, a)
    hr.save(first, b)
    assert headrace("diff", a, b).stdout == "No differences in 1 tensor\n"

    hr.save(second, b)
    result = headrace("diff", a, b, "--json")
    assert result.returncode == 1
    assert {it["name"]: (it["a"], it["b"]) for it in json.loads(result.stdout)["values"]} == {
        "step": ("1", "2"),
        "groups.0.lr": ("0.001", "0.0005"),
        "groups.0.betas": ("(0.9, 0.99)", "[0.9, 0.99]"),
        "one": ("1", "1.0"),
        "n": (None, "0"),
    }
    assert headrace("diff", a, b, "--prefix", "state").returncode == 0
    assert headrace("diff", a, b, "--prefix", "groups").stdout.startswith("0.betas")


def test_a_converted_model_loads_in_transformers(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 16, "n_positions": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes))
    model.config.save_pretrained(tmp_path / "in")
    torch.save(model.state_dict(), tmp_path / "in/pytorch_model.bin")
    result = headrace("convert", tmp_path / "in", tmp_path / "out", "--max-shard-size", "2k")
    assert result.returncode == 0
    assert "pytorch_model.bin" not in contents(tmp_path / "out")
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
