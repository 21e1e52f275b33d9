"""Makes files of `torch.save`, and compares what Headrace and `torch.load` give for them."""

import pickle
import zipfile
from argparse import Namespace
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from places import to_numpy

import headrace as hr

GRID = torch.arange(120.0).reshape(2, 3, 4, 5)
VIEWS = {
    "whole": GRID,
    "row": GRID[1],
    "transposed": GRID.permute(3, 1, 0, 2),
    "gaps": GRID[:, 1:, ::2, 1::3],
    "broadcast": GRID[0, :, :1, 2].expand(4, 3, 6),
    "scalar broadcast": GRID[1, 1, 1, 1].expand(7),
    "windows": GRID.flatten().unfold(0, 9, 4),
    "diagonal": GRID[0, 0].diagonal(),
    "scalar": GRID[1, 2, 3, 4],
    "empty": GRID[:, :0],
}


class Callback:
    def __init__(self, content=None):
        self.content = content


@pytest.fixture(params=["zip", "legacy"])
def save(request, folder):
    def save(content, name="model.pt", **options):
        is_zip = request.param == "zip"
        torch.save(content, folder / name, _use_new_zipfile_serialization=is_zip, **options)
        return folder / name

    return save


def bytes_of(tensor):
    return to_numpy(tensor.clone(memory_format=torch.contiguous_format)).tobytes()


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert bytes_of(ours) == bytes_of(theirs)
        return
    assert type(ours) is type(theirs)
    for attribute in "default_factory", "maxlen", "dtype":
        assert getattr(ours, attribute, None) == getattr(theirs, attribute, None)
    if isinstance(theirs, np.ndarray):
        assert (ours.shape, ours.tobytes()) == (theirs.shape, theirs.tobytes())
        assert ours.flags.writeable
        assert ours.strides == theirs.strides or not ours.size
    elif isinstance(theirs, dict):
        assert_same([*ours.items()], [*theirs.items()])
        assert getattr(ours, "_metadata", None) == getattr(theirs, "_metadata", None)
    elif isinstance(theirs, list | tuple | deque):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, Namespace | SimpleNamespace):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours == theirs if isinstance(theirs, set | frozenset) else repr(ours) == repr(theirs)


def load_both_ways(path):
    ours, theirs = hr.load(path, framework="torch"), torch.load(path, weights_only=False)
    assert_same(ours, theirs)
    return ours, theirs


def rezip(path, change, compression=zipfile.ZIP_STORED):
    """`change` takes the members, by their names within the archive's folder."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in change(members).items():
            archive.writestr(f"archive/{name}", content)
    return path


def with_pickle(folder, content):
    """An archive with that pickle, and a storage "0" of 6 floats."""
    torch.save(torch.arange(6.0), folder / "made.pt")
    return rezip(folder / "made.pt", lambda members: members | {"data.pkl": content})


def pickled_view(offset, shape, strides, key=b"0"):
    def pushed(value):
        return pickle.dumps(value, 2)[2:-1]

    storage = b"(U\7storagectorch\nFloatStorage\nU\1" + key + b"U\3cpuK\6tQ"
    arguments = storage + pushed(offset) + pushed(shape) + pushed(strides)
    return b"ctorch._utils\n_rebuild_tensor\n(" + arguments + b"tR"
