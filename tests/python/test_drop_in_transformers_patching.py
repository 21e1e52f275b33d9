"""How `from_pretrained` changes transformers during its call, and what it does if it cannot."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pretrained
import pytest
import torch
import transformers as tf
from hrz_reference import wrap_folder
from pretrained import load_both_ways
from tiny_models import (
    assert_same,
    save,
    tensors_of,
)

import headrace as hr
from headrace.transformers import from_pretrained

device = pretrained.device


def test_transformers_4_is_refused_by_name(folder, monkeypatch):
    monkeypatch.setattr("headrace.transformers.transformers.__version__", "4.57.1")
    with pytest.raises(hr.UnsupportedError, match=r"transformers 5 or later, but 4\.57\.1"):
        from_pretrained(folder)


def test_transformers_is_changed_only_for_the_calling_thread_and_until_it_returns(folder):
    class Spy(tf.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *arguments, **options):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(tf.LlamaForCausalLM.from_pretrained, folder, dtype="float16").result()
            assert not reports
            return super().from_pretrained(*arguments, **options)

    save("decoder", folder)
    before = dict(vars(tf.modeling_utils))
    with hr.record() as reports:
        model = from_pretrained(Spy, folder)
    assert sum(report.bytes for report in reports) == 4 * model.num_parameters()
    assert vars(tf.modeling_utils) == before


def test_overlapping_calls_leave_transformers_as_it_was(folder):
    """The first to start ends first, while the second has yet to read."""
    second_began, first_ended, calls = threading.Event(), threading.Event(), []

    class First(tf.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *arguments, **options):
            calls.append(pool.submit(from_pretrained, Second, folder))
            assert second_began.wait(60)
            return super().from_pretrained(*arguments, **options)

    class Second(tf.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *arguments, **options):
            second_began.set()
            assert first_ended.wait(60)
            return super().from_pretrained(*arguments, **options)

    save("decoder", folder)
    wrap_folder(folder)  # So only Headrace can load it.
    before = dict(vars(tf.modeling_utils))
    with ThreadPoolExecutor(1) as pool:
        first = from_pretrained(First, folder)
        first_ended.set()
    torch.testing.assert_close(tensors_of(calls[0].result()), tensors_of(first), rtol=0, atol=0)
    assert vars(tf.modeling_utils) == before


def test_it_is_the_same_under_the_patch(folder, device):
    auto_class = save("decoder", folder)
    with hr.patch(), hr.record() as reports:
        model = from_pretrained(auto_class, folder, device=device)
    assert sum(report.bytes for report in reports) == 4 * model.num_parameters()
    assert_same(model, auto_class.from_pretrained(str(folder)).to(device))


def test_a_changed_transformers_reads_for_itself_with_a_warning(folder, device, monkeypatch):
    auto_class = save("decoder", folder)
    usual = tf.core_model_loading.spawn_materialize
    monkeypatch.setattr(tf.core_model_loading, "spawn_materialize", lambda *a, **k: usual(*a, **k))
    with pytest.warns(UserWarning, match="no checksums.*spawn_materialize"):
        load_both_ways(auto_class, folder, device)
