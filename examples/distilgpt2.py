"""Loads a real model through Headrace, checks its logits, saves it, and opens that again.

Usage: python distilgpt2.py [NAME_OR_FOLDER]. It needs PyTorch and transformers.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

import headrace as hr


def main(source: str = "distilbert/distilgpt2") -> None:
    folder = source
    if not Path(source).is_dir():
        folder = snapshot_download(source, allow_patterns=["config.json", "*.safetensors*"])
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    tokens = torch.tensor([[464, 1660, 15623, 866, 262]], device=device)

    def logits_of(model: Any) -> Any:
        with torch.no_grad():
            return model.to(device).eval()(tokens).logits

    expected = logits_of(AutoModelForCausalLM.from_pretrained(folder))

    # The file has no output layer: it is tied to the embedding, so one tensor fills both.
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    with hr.record() as reports:
        hr.load(folder, into=model)
    print(f"loaded {reports[0].bytes:,} bytes to {device} in {reports[0].seconds:.3f} s")
    torch.testing.assert_close(logits_of(model), expected, rtol=0, atol=0)
    print("the logits equal those of transformers' own load")

    with tempfile.TemporaryDirectory() as saved:
        hr.save(model, saved, max_shard_size="200MB")
        model.config.save_pretrained(saved)
        reopened = AutoModelForCausalLM.from_pretrained(saved)
        torch.testing.assert_close(logits_of(reopened), expected, rtol=0, atol=0)
        print(f"transformers gives the same from the {len(hr.inspect(saved).files)} saved shards")


if __name__ == "__main__":
    main(*sys.argv[1:])
