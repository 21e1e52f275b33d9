"""What a reader of the docs has: an installed Headrace, and a machine with or without a GPU."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from pages import ROOT

BUILD = Path(os.environ.get("HEADRACE_BUILD", ROOT / "build")).resolve()
Web = runpy.run_path(str(ROOT / "tests/python/web.py"))["Web"]


def search_path(*folders):
    return os.pathsep.join(str(folder) for folder in folders if folder)


@pytest.fixture(scope="session")
def s3_endpoint():
    """A server on loopback with the model that the page on URLs loads, as S3 and as the Hub."""
    with Web() as server:
        model = safetensors.numpy.save({"weight": np.ones((4, 4), "float32")})
        server.put("my-bucket/model/model.safetensors", model)
        commit = {"sha": "a" * 40, "siblings": [{"rfilename": "model.safetensors"}]}
        server.put("api/models/my-org/my-model/revision/main", json.dumps(commit).encode())
        server.put(f"my-org/my-model/resolve/{commit['sha']}/model.safetensors", model)
        yield server.origin


@pytest.fixture(scope="session")
def installed(tmp_path_factory, s3_endpoint):
    """The variables of a shell in which this build is installed."""
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", prefix], check=True)
    libraries = next(prefix.glob("lib*/libheadrace.so")).parent
    nvrtc = next(ROOT.glob("build/nvidia/nvidia/*/lib/libnvrtc.so*")).parent
    programs = prefix / "bin", Path(sys.executable).parent, ROOT / "build/julia/bin"
    settings = ("AWS_", "HEADRACE_")
    inherited = {name: os.environ[name] for name in os.environ if not name.startswith(settings)}
    return inherited | {
        "CLONE": str(ROOT),
        "PATH": search_path(*programs, os.environ["PATH"]),
        "LD_LIBRARY_PATH": search_path(libraries, nvrtc, os.environ.get("LD_LIBRARY_PATH")),
        "PYTHONPATH": str(BUILD / "python"),
        "CMAKE_PREFIX_PATH": str(prefix),
        "PKG_CONFIG_PATH": str(libraries / "pkgconfig"),
        "HEADRACE_LIB_DIR": str(BUILD / "lib"),
        # Nothing may be left in the home folder.
        "HEADRACE_KERNEL_CACHE": str(prefix / "kernels"),
        "JULIA_DEPOT_PATH": f"{BUILD / 'julia-depot'}:",
        "CARGO_TARGET_DIR": str(BUILD / "rust"),
        # Nothing may leave loopback.
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "CARGO_NET_OFFLINE": "true",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_ENDPOINT": s3_endpoint,
        "HF_HOME": str(prefix / "huggingface"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "0",
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr.
        "no_proxy": "*",
        "OMP_NUM_THREADS": "1",  # Otherwise torchrun sets it, and prints a warning.
    }


@pytest.fixture
def no_gpu(installed):
    return installed | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def fake_gpu(installed):
    fakes = BUILD / "fake/cuda", BUILD / "fake/no_cufile"
    return installed | {"LD_LIBRARY_PATH": search_path(*fakes, installed["LD_LIBRARY_PATH"])}


@pytest.fixture(scope="session")
def real_gpu(installed):
    report = subprocess.check_output(["headrace", "load", "--json", __file__], env=installed)
    if json.loads(report)["target"] == "host":
        (pytest.fail if "HEADRACE_REQUIRE_GPU" in os.environ else pytest.skip)("there is no GPU")
    return installed
