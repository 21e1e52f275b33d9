"""`progress=True`."""

import re
import sys

import numpy as np
import pytest
from places import assert_same_model

import headrace as hr

MODEL = {"a": np.ones(1000, "float32"), "b": np.ones(1000, "uint8")}


def last_bar(capsys):
    out, err = capsys.readouterr()
    assert not out
    return err.rpartition("\r")[2]


def test_a_bar_ends_at_all_the_bytes_and_is_off_by_default(folder, capsys):
    hr.save(MODEL, folder)
    hr.load(folder)
    assert not last_bar(capsys)
    hr.save(MODEL, folder, max_shard_size=4000, progress=True)
    assert re.match(r"Saving: 100%.* 5\.00k/5\.00k", last_bar(capsys))
    assert_same_model(hr.load(folder, progress=True), MODEL)
    assert re.match(r"Loading: 100%.* 5\.00k/5\.00k", last_bar(capsys))


def test_only_the_first_wait_shows_a_bar(folder, capsys):
    hr.save(MODEL, folder)
    pending = hr.Model(folder).load_async(names=["b"], progress=True)
    pending.wait()
    assert "1.00k/1.00k" in last_bar(capsys)
    pending.wait()
    assert not last_bar(capsys)


def test_without_tqdm_nothing_moves(folder, monkeypatch):
    hr.save(MODEL, folder / "old")
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    into = {"b": np.zeros(1000, "uint8")}
    with pytest.raises(hr.UnsupportedError, match="pip install tqdm"):
        hr.load(folder / "old", into=into, progress=True)
    with pytest.raises(hr.UnsupportedError, match="pip install tqdm"):
        hr.save(MODEL, folder / "new", progress=True)
    assert not into["b"].any()
    assert not (folder / "new").exists()
