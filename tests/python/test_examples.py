"""The examples, run in this process to spare another import of PyTorch."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from machine import require_hub

EXAMPLE = Path(__file__).parents[2] / "examples" / "distilgpt2.py"
REAL_MODEL = "distilbert/distilgpt2"

pytestmark = pytest.mark.slow


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *map(str, arguments)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_a_tiny_gpt2_gives_the_same_logits_through_headrace(folder, run_example):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_positions=8, n_embd=8, n_layer=1, n_head=2))
    model.save_pretrained(folder)
    output = run_example(folder)
    assert f"loaded {4 * model.num_parameters():,} bytes" in output
    assert "transformers gives the same" in output


def test_distilgpt2_gives_the_same_logits_through_headrace(run_example):
    require_hub(REAL_MODEL)
    assert "the same from the 2 saved shards" in run_example()
