"""`--load-format headrace`, with vLLM from its official wheel. on_vllm_ranks.py has the cases."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from huggingface_hub import snapshot_download
from machine import require_hub
from processes import run_python

import headrace as hr

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "build/vllm"
REAL_MODEL = "distilbert/distilgpt2"


def install_entry_points(folder):
    """Writes those of pyproject.toml as pip does. vLLM learns of the loader in no other way."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    metadata = folder / f"headrace-{hr.__version__}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: headrace\nVersion: {hr.__version__}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)


@pytest.mark.slow
def test_two_ranks_get_the_weights_that_vllms_own_loader_gives(folder):
    if not (PACKAGES / "vllm").exists():
        pytest.skip("there is no vLLM: `scripts/setup test` installs it")
    require_hub(REAL_MODEL)
    model = snapshot_download(REAL_MODEL, allow_patterns=["config.json", "model.safetensors"])
    hr.save(hr.load(model), folder / "compressed", compress=True)
    shutil.copy(Path(model, "config.json"), folder / "compressed")
    install_entry_points(folder)

    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(PACKAGES), str(folder)]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "RANKS_MODEL": model}
    variables |= {"VLLM_CACHE_ROOT": str(folder), "VLLM_CONFIG_ROOT": str(folder)}
    variables |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["VLLM_LOGGING_LEVEL"] = "ERROR"
    command = [sys.executable, Path(__file__).with_name("vllm_ranks.py"), folder]
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=800
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" passed") == 2


def test_the_entry_point_is_light_and_only_warns_of_a_vllm_that_it_cannot_serve(tmp_path):
    (tmp_path / "vllm.py").write_text("raise RuntimeError('another version')")
    code = """
        import logging, os, headrace.vllm
        print("torch" in sys.modules, len(os.listdir("/proc/self/task")))
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        sys.path.insert(0, sys.argv[1])
        headrace.vllm.register()
    """
    assert run_python(code, tmp_path) == [
        "False 1",
        "--load-format headrace is not available with this vLLM: RuntimeError('another version')",
    ]
