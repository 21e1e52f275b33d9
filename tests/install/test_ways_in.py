"""Each way to get Headrace, from a folder outside the checkout. scripts/test-install runs these."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

MAIN_JOB = """
import os, sys, headrace as hr
assert hr.__file__.startswith(sys.prefix)
content = os.urandom(3_000_001)
with open("data.bin", "wb") as file:
    file.write(content)
memory = hr.empty(len(content), "uint8", device="cuda:0" if hr.gpu_count() else "cpu")
hr.File("data.bin").read(memory)
hr.save({"bytes": memory}, "model")
loaded = bytearray(len(content))
hr.load("model", into={"bytes": loaded})
assert loaded == content
"""

USE_THE_EXTRAS = """
import ctypes, sys, headrace as hr
hr.Module("#include <cuda_fp16.h>\\n__global__ void twice(__half* x) { *x += *x; }")
a = memoryview(bytearray((ctypes.c_float * 4)(1, 2, 3, 4))).cast("f", (2, 2))
product = memoryview(bytearray(16)).cast("f", (2, 2))
hr.matmul(a, a, out=product, device="cpu")
assert product.tolist() == [[7, 10], [15, 22]]
print(open("/proc/self/maps").read())
"""


def run(*command, **options):
    options = {"stdout": subprocess.PIPE, "text": True, "timeout": 3600} | options
    return subprocess.run(command, check=True, **options).stdout


class Environment:
    """A new Python environment. What runs in it finds no compiler and no CUDA toolkit."""

    def __init__(self, folder, *pip_arguments):
        self.folder, self.bin = folder, folder / "venv/bin"
        run(sys.executable, "-m", "venv", folder / "venv")
        run(self.bin / "pip", "install", "--quiet", *pip_arguments, cwd=folder)

    def run(self, program, *arguments, **variables):
        bare = {"PATH": str(self.bin), "HOME": str(self.folder), "CUDA_HOME": str(self.folder)}
        return run(self.bin / program, *arguments, cwd=self.folder, env=bare | variables)

    def check_main_job(self):
        self.run("python", "-c", MAIN_JOB)
        report = json.loads(self.run("headrace", "load", "model", "--json"))
        assert report["verified_bytes"] == 3_000_001


def built(pattern):
    (file,) = Path(os.environ["HEADRACE_DIST"]).glob(pattern)
    return file


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel"), "--no-index", built("*.whl"))


@pytest.fixture
def git_url(tmp_path):
    """The commit that is checked out, as the branch `main` of another repository."""
    run("git", "init", "--quiet", "--bare", "--initial-branch=main", tmp_path / "headrace.git")
    run(
        "git", "-C", tmp_path / "headrace.git", "fetch", "-q", "--update-shallow", ROOT, "HEAD:main"
    )
    return (tmp_path / "headrace.git").as_uri()


def test_the_wheel_runs_the_main_job_and_the_selftest(from_wheel):
    from_wheel.check_main_job()
    from_wheel.run("headrace", "selftest", ".")


def test_the_wheel_patches_a_program_without_being_activated(from_wheel):
    code = "import sys; print(sys.prefix, 'headrace._patch' in sys.modules)"
    (from_wheel.folder / "app.py").write_text(code)
    output = from_wheel.run("headrace", "run", "app.py", PATH="/usr/bin")
    assert output == f"{from_wheel.bin.parent} True\n"


def test_the_wheel_is_small_and_portable():
    wheel = built("*.whl")
    assert wheel.stat().st_size < 15e6
    assert "manylinux" in wheel.name
    assert ("-cp312-abi3-" in wheel.name) == (sys.version_info >= (3, 12))


def test_importing_the_wheel_starts_no_cuda(from_wheel):
    code = "import headrace; print(open('/proc/self/maps').read())"
    maps = from_wheel.run("python", "-c", code)
    assert ("headrace/_core" in maps, "libcu" in maps, "libnv" in maps) == (True, False, False)


@pytest.mark.parametrize("cuda", ["cu12", "cu13"])
def test_the_wheels_extras_bring_the_optional_libraries(tmp_path, cuda):
    environment = Environment(tmp_path, f"{built('*.whl')}[{cuda},openblas]")
    # The loader gives up at a broken file, so these hide the system's copies.
    for soname in ("libnvrtc.so.12", "libnvrtc.so.13", "libopenblas.so.0"):
        (tmp_path / soname).touch()
    maps = environment.run("python", "-c", USE_THE_EXTRAS, LD_LIBRARY_PATH=str(tmp_path))
    for name in (f"libnvrtc.so.{cuda[2:]}", "libscipy_openblas.so"):
        assert re.search(f"venv/lib/.*/{name}", maps), name
    for soname in (f"libcublas.so.{cuda[2:]}", "libcufile.so.0"):
        assert list(tmp_path.glob(f"venv/lib/*/site-packages/nvidia/*/lib/{soname}"))


def test_the_source_archive(tmp_path):
    Environment(tmp_path, "--no-cache-dir", built("*.tar.gz")).check_main_job()


def test_pip_with_a_git_url(tmp_path, git_url):
    Environment(tmp_path, f"git+{git_url}").check_main_job()


def test_fetch_content_with_a_git_url(tmp_path, git_url):
    source = shutil.copytree(ROOT / "examples/project", tmp_path / "project")
    options = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", f"-DHEADRACE_URL={git_url}"]
    run("cmake", "-S", source, "-B", source / "build", *options)
    run("cmake", "--build", source / "build")
    (tmp_path / "digits").write_text("123456789")
    output = run(source / "build/load_file", tmp_path / "digits")
    assert output == f"9 bytes, CRC-32C {0xE3069283}\n"  # The standard's check value.
    assert not list(source.rglob("libheadrace_bench.a"))
