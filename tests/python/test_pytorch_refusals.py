"""Files of `torch.save` that are damaged, made up, or hold objects that are never rebuilt."""

import struct
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import pytorch_files
import torch
from pytorch_files import GRID, VIEWS, Callback, assert_same, pickled_view, rezip, with_pickle

import headrace as hr

save = pytorch_files.save


@pytest.mark.parametrize(
    "value", [np.array([None]), np.zeros(1, "i4,f4"), np.datetime64(1, "s"), np.ma.ones(1)]
)
def test_other_numpy_values_are_foreign(save, value):
    with pytest.raises(hr.UnsupportedError, match="class 'numpy"):
        hr.load(save({"value": value}))


def test_a_cyclic_or_heavily_shared_value_blocks_only_the_loads_that_ask_for_it(save):
    cyclic, doubled, deep, betas = [GRID], [0], [], (0.9, 0.99)
    cyclic.append(cyclic)
    for _ in range(70):
        deep = [deep]
    for _ in range(50):
        doubled = [doubled, doubled]
    odd = {"holds itself": cyclic, "repeats shared": doubled, "nested deeper": deep}
    model = {"w": GRID, "betas": [betas, betas]}
    checkpoint = {"run": odd, "model": model, "ema": model}
    checkpoint["all"] = {"again": checkpoint}
    with hr.Model(save(checkpoint)) as opened:
        for prefix in "model", "ema":
            assert_same(opened.load(framework="torch", prefix=prefix), model)
        for words in odd:
            with pytest.raises(hr.UnsupportedError, match=f"list .*{words}"):
                opened.load(prefix=f"run.{words}")
        with pytest.raises(hr.UnsupportedError, match="holds itself"):
            opened.load(prefix="all")


def test_a_foreign_object_blocks_only_the_loads_that_ask_for_it(save):
    path = save({"weights": {"w": GRID}, "callback": Callback(), "best": range(1)})
    with pytest.raises(hr.UnsupportedError, match=r"pytorch_files\.Callback.*prefix="):
        hr.load(path)
    with pytest.raises(hr.UnsupportedError, match=r"\.Callback.*--prefix.*names="):
        hr.load(path, names=["callback.content"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(hr.load(path, framework="torch", names=["weights.w"]), {"weights.w": GRID})
        assert_same(hr.load(path, framework="torch", prefix="weights"), {"w": GRID})
    with pytest.raises(hr.UnsupportedError, match=r"linear\.Linear.*state_dict"):
        hr.load(save(torch.nn.Linear(1, 1)))


def test_a_refusal_suggests_a_prefix_that_loads(save):
    callbacks = {Callback: {"scores": [*GRID[0]]}}  # Early versions of Lightning have such keys.
    path = save({"callbacks": callbacks, "optimizer": [*GRID], "state_dict": {"w": GRID}})
    words = r"\['callbacks'\] has a key with an object .*\.Callback.*prefix='state_dict'"
    with pytest.raises(hr.UnsupportedError, match=words):
        hr.load(path)
    with pytest.raises(hr.UnsupportedError, match="prefix=, or"):
        hr.load(save({"first": Callback(), "model": [GRID, Callback()]}))
    with pytest.raises(hr.UnsupportedError, match="prefix='ema'"):
        hr.load(save({"first": Callback(), "model": [*GRID, Callback()], "ema": [GRID]}))


def test_a_prefix_warns_only_of_the_objects_below_it(save):
    stored = torch.nn.Linear(3, 2)
    path = save({"model": stored.state_dict(), "model_ema": stored, "run": [GRID, Callback(GRID)]})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(hr.load(path, framework="torch", prefix="model"), stored.state_dict())
        filled = hr.load(path, prefix="model.", into=torch.nn.Linear(3, 2))
    assert_same(filled.state_dict(), stored.state_dict())
    with pytest.warns(UserWarning, match=r"without 'run\.1': .*Callback"):
        assert [*dict(hr.iter_tensors(path, prefix="run"))] == ["0"]


@pytest.mark.parametrize("prefix", ["model", "model.0."])
def test_a_prefix_that_leads_to_a_pickled_module_names_its_class(save, prefix):
    path = save({"model": torch.nn.Sequential(torch.nn.Linear(3, 2))})
    for options in {}, {"into": torch.nn.Linear(3, 2)}, {"names": ["weight"]}:
        with pytest.raises(hr.UnsupportedError, match=r"container\.Sequential"):
            hr.load(path, prefix=prefix, **options)


@pytest.mark.filterwarnings("ignore:.*(quantiz|Storage|experimental)")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Callback([GRID]), "Callback"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.quantize_per_tensor(GRID, 1, 0, torch.qint8), "quantised"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(2, dtype=torch.complex32), "complex32"),
        (lambda: torch.ones(1).expand(2**40), "limit for views"),
        (lambda: {GRID: 1}, "tensor as a key"),
        (lambda: defaultdict(Callback, a=GRID), "defaultdict.*Callback"),
    ],
)
def test_a_tensor_that_cannot_be_loaded_is_never_left_out_in_silence(save, make, words):
    path = save({"odd": make(), "plain": GRID})
    with pytest.warns(UserWarning, match=f"without 'odd'.*{words}"):
        assert_same(dict(hr.iter_tensors(path, framework="torch")), {"plain": GRID})
    with pytest.raises(hr.UnsupportedError, match=words):
        hr.load(path, names=["odd"])


def test_nothing_that_the_file_names_is_run(save, folder):
    class Trap:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    path = save({"trap": Trap(), "w": GRID}, pickle_protocol=4)
    with pytest.raises(hr.UnsupportedError, match=r"Path\.touch"):
        hr.load(path)
    assert not (folder / "ran").exists()
    torch.load(path, weights_only=False)
    assert (folder / "ran").exists()


def flip_bit_of(path, found):
    content = bytearray(path.read_bytes())
    content[content.index(found)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["whole", "transposed"])
def test_damage_to_a_storage_is_found(folder, device, name):
    torch.save({name: VIEWS[name], "row": GRID[0]}, path := folder / "model.pt")
    with hr.record() as reports:
        hr.load(path, device=device)
    assert sum(report.verified_bytes for report in reports) == GRID.nbytes
    flip_bit_of(path, struct.pack("<2f", 118, 119))
    with pytest.raises(hr.ChecksumError, match=name):
        hr.load(path, framework="torch")
    with pytest.raises(hr.ChecksumError, match=name):
        hr.load(path, device=device)
    assert hr.load(path, device=device, verify=False)[name].numpy().max() == 119
    flip_bit_of(path, b"row")
    with pytest.raises(hr.ChecksumError, match="pickle"):
        hr.inspect(path)


def test_a_cut_file_is_called_one(save):
    content = (path := save({"w": GRID})).read_bytes()
    for size in 60, 200, len(content) - 1:
        path.write_bytes(content[:size])
        with pytest.raises(hr.FormatError, match="incomplete download"):
            hr.inspect(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"}N" + b"2\x86" * 60 + b"Ns.", "expands past the limit"),
        (b"Nr\xff\xff\xff\x7f.", "memo is too large"),
        (b"\x8e" + b"\xff" * 8 + b".", "no end"),
        (b"N(a.", "stack is empty"),
        (b"cos\nsystem\n}b.", "no object"),
        (b"\xff.", "opcode 0xff"),
        (pickled_view(1, (6,), (1,)) + b".", "reaches past"),
        (pickled_view(0, (5,), (2**62,)) + b".", "reaches past"),
        (pickled_view(0, (2**40, 2**40), (0, 0)) + b".", "larger than any memory"),
        (pickled_view(5, (2,), (-1,)) + b".", "malformed tensor"),
        (pickled_view(0, (1,) * 65, (1,) * 65) + b".", "over 64 axes"),
        (pickled_view(0, (1,), (1,), key=b"7") + b".", "the file lacks"),
        (b"(" + pickled_view(0, (2**25,), (0,)) + b"222t.", "tied tensors pass the limit"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_made_up_pickle_is_refused(folder, content, words):
    with pytest.raises(hr.FormatError, match=words):
        hr.inspect(with_pickle(folder, content))


def test_torchscript_is_named(folder):
    """`torch.load` knows it by the same member."""
    path = rezip(with_pickle(folder, b"N."), lambda it: it | {"constants.pkl": b")."})
    with pytest.raises(hr.FormatError, match="TorchScript"):
        hr.load(path)
