"""Each way to get Headrace, from a folder outside the checkout. scripts/test-install runs these."""

import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CRC_OF_DIGITS = 0xE3069283  # The standard's check value of CRC-32C, for "123456789".

MAIN_JOB = """
import os, headrace as hr
assert "/venv/lib/" in hr.__file__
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

# An exception is thrown and caught inside the library.
FAIL_IN_THE_LIBRARY = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
assert library.headrace_file_open(b"missing", 0, ctypes.byref(ctypes.c_void_p())) != 0
library.headrace_error_message.restype = ctypes.c_char_p
print(library.headrace_error_message())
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


def conda_forge(prefix, *packages):
    channel = ["--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, *channel, *packages)


class Environment:
    """A new Python environment. What runs in it finds no compiler and no CUDA toolkit."""

    def __init__(self, folder, *pip_arguments):
        self.folder, self.bin = folder, folder / "venv/bin"
        run(sys.executable, "-m", "venv", folder / "venv")
        (folder / "digits").write_text("123456789")
        run(self.bin / "pip", "install", "--quiet", *pip_arguments, cwd=folder)

    def run(self, program, *arguments, **variables):
        bare = {"PATH": str(self.bin), "HOME": str(self.folder), "CUDA_HOME": str(self.folder)}
        return run(self.bin / program, *arguments, cwd=self.folder, env=bare | variables)

    def check_main_job(self):
        self.run("python", "-c", MAIN_JOB)
        report = json.loads(self.run("headrace", "load", "model", "--json"))
        assert report["verified_bytes"] == 3_000_001

    def config(self, name):
        return self.run("headrace", "config", f"--{name}").removesuffix("\n")

    def compile(self, compiler, source):
        """Builds an example with the flags of `headrace config`."""
        shutil.copy(ROOT / "examples" / source, self.folder)
        flags = f"{self.config('cflags')} {self.config('libs')}"
        run(f"{compiler} {Path(source).name} {flags} -o program", shell=True, cwd=self.folder)
        return self.folder / "program"


def built(pattern):
    (file,) = Path(os.environ["HEADRACE_DIST"]).glob(pattern)
    return file


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel") / "with spaces", built("*.whl"), "numpy")


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """The commit that is checked out, as the branch `main` of another repository."""
    repository = tmp_path_factory.mktemp("git") / "headrace.git"
    run("git", "init", "--quiet", "--bare", "--initial-branch=main", repository)
    run("git", "-C", repository, "fetch", "-q", "--update-shallow", ROOT, "HEAD:main")
    return repository.as_uri()


@pytest.fixture(scope="module")
def from_git(tmp_path_factory, git_url):
    return Environment(tmp_path_factory.mktemp("git"), f"git+{git_url}", "numpy")


@pytest.fixture(params=["wheel", "git"])
def installed(request):
    return request.getfixturevalue(f"from_{request.param}")


@pytest.fixture(scope="module")
def as_rhel_8(tmp_path_factory):
    """The words that start a program with the kernel's calls and the library versions of RHEL 8.

    There is no libstdc++ among those libraries.
    """
    folder = tmp_path_factory.mktemp("rhel")
    if platform.machine() != "x86_64":
        pytest.skip("conda-forge has these old libraries only for x86-64")
    packages = ["sysroot_linux-64=2.28", "libgcc-ng=8", "libcurl=7.61", "zlib=1.2.11"]
    conda_forge(folder / "old", *packages)
    for library in folder.glob("old/lib/libstdc++*"):
        library.unlink()
    (glibc,) = folder.glob("old/*/sysroot/lib64")
    run("cc", Path(__file__).with_name("as_linux_4_18.c"), "-o", folder / "as_linux_4_18")
    loader = [glibc / "ld-2.28.so", "--inhibit-cache", "--library-path"]
    return [folder / "as_linux_4_18", *loader, f"{glibc}:{folder / 'old/lib'}"]


def test_the_main_job_and_the_selftest(installed):
    installed.check_main_job()
    installed.run("headrace", "selftest", ".")


def test_the_readmes_examples_print_what_it_shows(installed):
    pages = runpy.run_path(str(ROOT / "tests/docs/pages.py"))
    blocks = pages["code_blocks"]((ROOT / "README.md").read_text())
    assert {block.language for block in blocks} == {"python"}
    code = "".join(block.text for block in blocks)
    output = installed.run("python", "-c", code, CUDA_VISIBLE_DEVICES="")
    assert output == "".join(block.output.text for block in blocks if block.output)


def test_a_program_is_patched_without_activating_the_environment(installed):
    code = "import sys; print(sys.prefix, 'headrace._patch' in sys.modules)"
    (installed.folder / "app.py").write_text(code)
    output = installed.run("headrace", "run", "app.py", PATH="/usr/bin")
    assert output == f"{installed.bin.parent} True\n"


def test_config_builds_a_c_program(installed):
    program = installed.compile("cc", "c/read_file.c")
    assert f"{CRC_OF_DIGITS:x}" in installed.run(program, "digits")
    assert f"=> {installed.bin.parent}/share/libheadrace.so.0.1" in run("ldd", program)


def test_cmake_builds_a_c_program(installed, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.22)
        project(p C)
        find_package(headrace 0.1 REQUIRED)
        add_executable(program "{ROOT}/examples/c/read_file.c")
        target_link_libraries(program headrace::headrace)""")
    run("cmake", ".", "-GNinja", f"-Dheadrace_DIR={installed.config('cmakedir')}", cwd=tmp_path)
    run("cmake", "--build", tmp_path)
    assert f"{CRC_OF_DIGITS:x}" in installed.run(tmp_path / "program", "digits")


def test_config_finds_the_library_of_an_installation_into_a_folder(tmp_path):
    environment = Environment(tmp_path, "--target", "packages", built("*.whl"))
    environment.bin = tmp_path / "packages/bin"
    program = environment.compile("cc", "c/read_file.c")
    assert f"{CRC_OF_DIGITS:x}" in environment.run(program, "digits")
    assert Path(environment.config("cmakedir")).is_relative_to(tmp_path / "packages")


def test_a_build_from_git_has_the_cpp_interface_too(from_git):
    program = from_git.compile("c++ -std=c++20", "project/load_file.cpp")
    assert from_git.run(program, "digits") == f"9 bytes, CRC-32C {CRC_OF_DIGITS}\n"


def test_the_wheel_is_small_and_portable():
    wheel = built("*.whl")
    assert wheel.stat().st_size < 15e6
    assert wheel.name.endswith(f"-manylinux_2_28_{platform.machine()}.whl")
    assert ("-cp312-abi3-" in wheel.name) == (sys.version_info >= (3, 12))


def test_the_wheel_keeps_its_libstdcxx_to_itself(from_wheel):
    prefix = from_wheel.bin.parent
    (module,) = prefix.glob("lib/*/site-packages/headrace/_core*.so")
    for binary, public in (
        (module, "PyInit__core"),
        (prefix / "share/libheadrace.so.0.1", "headrace_"),
    ):
        names = run("nm", "-Dj", "--defined-only", binary).split()
        assert {name[: len(public)] for name in names} == {public}
        assert not re.search(r"libstdc\+\+|RPATH|RUNPATH", run("readelf", "--dynamic", binary))
    assert [path.name for path in prefix.glob("include/headrace/*")] == ["headrace.h"]


def test_the_wheels_command_runs_on_rhel_8(from_wheel, as_rhel_8):
    from_wheel.run(*as_rhel_8, from_wheel.bin / "headrace", "selftest", ".")
    with runpy.run_path(str(ROOT / "tests/python/web.py"))["Web"]() as web:
        load = ["load", web.put("digits", b"123456789"), "--checksum", "--json"]
        report = json.loads(from_wheel.run(*as_rhel_8, from_wheel.bin / "headrace", *load))
    assert report["crc32c"] == f"{CRC_OF_DIGITS:x}"


def test_the_wheels_module_and_library_run_on_rhel_8(from_wheel, as_rhel_8, tmp_path):
    # This machine's own Python needs its own glibc.
    conda_forge(tmp_path / "python", "python={}.{}".format(*sys.version_info))
    (packages,) = from_wheel.bin.parent.glob("lib/*/site-packages")
    library = f"{from_wheel.config('libdir')}/libheadrace.so.0.1"
    python = [*as_rhel_8, tmp_path / "python/bin/python", "-c"]
    from_wheel.run(*python, MAIN_JOB, PYTHONPATH=str(packages))
    assert "No such file" in from_wheel.run(*python, FAIL_IN_THE_LIBRARY, library)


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


def test_fetch_content_with_a_git_url(tmp_path, git_url):
    source = shutil.copytree(ROOT / "examples/project", tmp_path / "project")
    options = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", f"-DHEADRACE_URL={git_url}"]
    run("cmake", "-S", source, "-B", source / "build", *options)
    run("cmake", "--build", source / "build")
    (tmp_path / "digits").write_text("123456789")
    output = run(source / "build/load_file", tmp_path / "digits")
    assert output == f"9 bytes, CRC-32C {CRC_OF_DIGITS}\n"
    assert not list(source.rglob("libheadrace_bench.a"))
