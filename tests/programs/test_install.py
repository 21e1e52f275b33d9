"""What `cmake --install` and CPack make of this build, used from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BUILD, ROOT, Machine

# As in a program of C, Rust or Julia, nothing tells the library where Python's packages are.
COMPILE_IN_THE_LIBRARY = """
import ctypes, sys
library, code, module = ctypes.CDLL(sys.argv[1]), b"__global__ void f() {}", ctypes.c_void_p()
library.headrace_module_create(code, ctypes.c_size_t(len(code)), 0, None, ctypes.byref(module))
library.headrace_error_message.restype = ctypes.c_char_p
print(library.headrace_error_message())
"""


def attempt(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.glob("lib*/libheadrace.so"))


@pytest.fixture(scope="module")
def project(prefix):
    source = shutil.copytree(ROOT / "examples/project", prefix.parent / "project")
    run("cmake", "-S", source, "-B", source / "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", source / "build")
    return source / "build"


def configure(folder, prefix, text):
    (folder / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.22)\n{text}")
    return attempt("cmake", ".", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=folder)


def test_a_cmake_project_loads_a_file(project, machine, data, crc32c):
    result = machine.run(project / "load_file", data)
    assert result.stdout == f"1300001 bytes, CRC-32C {crc32c(data.read_bytes())}\n"


def test_an_error_is_caught_by_its_type_outside_the_library(project, no_gpu):
    assert no_gpu.run(project / "load_file", "missing").stderr.startswith("not_found: ")


def test_the_example_that_nvcc_builds(project, data):
    if "CMAKE_CUDA_COMPILER_VERSION" not in "".join(
        path.read_text() for path in project.glob("CMakeFiles/*/CMakeCUDACompiler.cmake")
    ):
        pytest.skip("there is no CUDA toolkit")
    result = Machine().run(project / "count_lines", data)
    if "cannot use a GPU" in result.stderr and "HEADRACE_REQUIRE_GPU" not in os.environ:
        pytest.skip("it is built, but there is no GPU")
    lines = data.read_bytes().count(b"\n")
    assert result.stdout == f"{lines} lines\n", result.stderr


def test_pkg_config_builds_a_c_program(library, data, crc32c, tmp_path):
    environment = os.environ | {"PKG_CONFIG_PATH": str(library.parent / "pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", "headrace", env=environment).split()
    run("cc", ROOT / "examples/c/read_file.c", *flags, "-o", tmp_path / "program")
    result = Machine(LD_LIBRARY_PATH=str(library.parent)).run(tmp_path / "program", data)
    assert f"{crc32c(data.read_bytes()):x}" in result.stdout


@pytest.fixture(params=["built", "installed"])
def command(request, prefix, tmp_path):
    """A link to the command. The installed one is in a folder whose name a shell would act on."""
    folder = BUILD
    if request.param == "installed":
        folder = tmp_path / "it's (a, b) & c"
        shutil.copytree(prefix, folder, symlinks=True, copy_function=os.link)
    (tmp_path / "link").symlink_to(folder / "bin/headrace")
    return tmp_path / "link"


def test_config_builds_a_c_program_that_finds_the_library(command, data, crc32c, tmp_path):
    script = 'eval cc read_file.c $("$0" config --cflags --libs) -o program'
    shutil.copy(ROOT / "examples/c/read_file.c", tmp_path)
    run("sh", "-c", script, command, cwd=tmp_path)
    assert f"{crc32c(data.read_bytes()):x}" in Machine().run(tmp_path / "program", data).stdout
    assert f"=> {command.resolve().parents[1]}/lib" in run("ldd", tmp_path / "program")


def test_config_names_the_folders_that_cmake_finds(command, tmp_path):
    values = json.loads(run(command, "config", "--json"))
    text = f"""project(p NONE)
        find_package(headrace 0.1 REQUIRED PATHS "{values["cmakedir"]}" NO_DEFAULT_PATH)
        get_target_property(headers headrace::headrace INTERFACE_INCLUDE_DIRECTORIES)
        get_target_property(library headrace::headrace LOCATION)
        file(WRITE found "${{headers}}\\n${{library}}")"""
    assert configure(tmp_path, "", text).returncode == 0
    headers, library = map(Path, (tmp_path / "found").read_text().splitlines())
    assert headers.samefile(values["includedir"])
    assert library.parent.samefile(values["libdir"])


def test_config_prints_the_same_values_in_each_form(command):
    values = json.loads(run(command, "config", "--json"))
    assert list(values) == ["cflags", "libs", "includedir", "libdir", "cmakedir"]
    assert dict(line.split(maxsplit=1) for line in run(command, "config").splitlines()) == values
    for name, value in values.items():
        assert run(command, "config", f"--{name}") == f"{value}\n"


def test_config_of_a_copied_command_names_what_is_missing(prefix, tmp_path):
    result = attempt(shutil.copy(prefix / "bin/headrace", tmp_path), "config", "--libs")
    assert (result.returncode, result.stdout) == (1, "")
    assert "libheadrace.so" in result.stderr


@pytest.mark.parametrize(
    ("wanted", "words"), [("0.0", "compatible"), ("COMPONENTS mip", "no component mip")]
)
def test_another_version_or_an_unknown_component_is_refused(prefix, tmp_path, wanted, words):
    result = configure(
        tmp_path, prefix, f"project(p NONE)\nfind_package(headrace {wanted} REQUIRED)"
    )
    assert result.returncode == 1
    assert words in " ".join(result.stderr.split())


def test_the_mpi_component_links(prefix, library, tmp_path):
    if not library.with_name("libheadrace_mpi.so").exists():
        pytest.skip("there is no MPI")
    text = f"""project(p CXX)
        find_package(headrace REQUIRED COMPONENTS mpi)
        add_executable(program "{ROOT}/examples/work_on_ranks.cpp")
        target_link_libraries(program headrace::mpi)"""
    assert configure(tmp_path, prefix, text).returncode == 0
    run("cmake", "--build", tmp_path)
    assert f"{library.parent}/libheadrace_mpi.so.0.1" in run("ldd", tmp_path / "program")


def test_the_library_is_versioned_and_needs_only_the_systems_libraries(library):
    dynamic = run("readelf", "--dynamic", library)
    assert re.findall(r"SONAME.*\[(.*)\]", dynamic) == ["libheadrace.so.0.1"]
    needed = set(re.findall(r"NEEDED.*\[(lib[^.]*)", dynamic))
    assert needed <= {"libc", "libdl", "libgcc_s", "libm", "libpthread", "libstdc++", "libz"}


def names_in(listing, kinds):
    """The qualified names of the symbols of these kinds, without their parameters."""
    pattern = rf"^\w+ [{kinds}] (?:typeinfo(?: name)? for |vtable for )?([^(\[\n]*)"
    return set(re.findall(pattern, listing, re.MULTILINE))


def test_the_library_exports_the_public_names_and_no_others(prefix, library):
    headers = "".join(path.read_text() for path in prefix.glob("include/headrace/*"))
    words = set(re.findall(r"\w+", re.sub(r"//.*", "", headers))) - {"State", "detail", "compute"}

    def is_public(name):
        return name.startswith("headrace") and set(re.findall(r"\w+", name)) <= words

    exported = names_in(run("nm", "-CD", "--defined-only", library), "A-Za-z")
    assert {name for name in exported if not is_public(name)} == set()

    # The static library still tells the functions that are defined once from inline ones.
    defined = names_in(run("nm", "-C", BUILD / "src/libheadrace.a"), "T")
    outermost = re.compile(r"headrace_\w+|headrace::([A-Z]\w*::)*[^:]+")
    public = {name for name in defined if is_public(name) and outermost.fullmatch(name)}
    assert {"headrace::File::read", "headrace::load"} <= public
    assert public - exported == set()


def test_the_debian_package_holds_a_command_that_runs(tmp_path, data, no_gpu):
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("this is not Debian or Ubuntu")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    (package,) = tmp_path.glob("headrace_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert ("libstdc++6" in depends, "mpi" in depends) == (True, False)
    run("dpkg-deb", "--extract", package, tmp_path)
    assert no_gpu.run(tmp_path / "usr/bin/headrace", "load", data).returncode == 0
    for name in ("headrace.hpp", "headrace.pc", "headrace-config.cmake", "libheadrace.so.0.1"):
        assert list((tmp_path / "usr").rglob(name)), name


def test_a_missing_compiler_is_named_with_the_line_that_installs_it(tmp_path):
    result = attempt(shutil.which("cmake"), "-S", ROOT, "-B", tmp_path, env={"PATH": str(tmp_path)})
    assert result.returncode == 1
    assert "sudo apt-get install g++" in result.stderr


def test_a_missing_driver_is_named_with_the_line_that_installs_it(data):
    result = Machine().headrace("load", data, "--device", "cuda:0")
    if "no NVIDIA driver" not in result.stderr:
        pytest.skip("this machine has a driver")
    assert result.returncode == 1
    assert "`sudo ubuntu-drivers install`" in result.stderr


@pytest.mark.parametrize("packages", ["lib/python3.12/site-packages", "."], ids=["venv", "target"])
def test_a_wheels_library_looks_for_nvrtc_among_pythons_packages(packages, tmp_path):
    theirs = tmp_path / packages / "nvidia/cuda_nvrtc/lib"
    theirs.mkdir(parents=True)
    (theirs / "libnvrtc.so.12").touch()  # The error about a broken file names it.
    for soname in ("libnvrtc.so.12", "libnvrtc.so.13"):
        (tmp_path / soname).touch()  # The loader gives up at these, before the system's copies.
    (tmp_path / "share").mkdir()
    library = shutil.copy(BUILD / "lib/libheadrace.so", tmp_path / "share")
    machine = Machine(LD_LIBRARY_PATH=f"{tmp_path}:{BUILD / 'fake/cuda'}", CUDA_HOME=str(tmp_path))
    result = machine.run(sys.executable, "-c", COMPILE_IN_THE_LIBRARY, library)
    assert str(theirs) in result.stdout, result.stderr


def test_cufile_is_found_among_pythons_packages_or_named(prefix, data, tmp_path):
    if "libcufile" in run("/sbin/ldconfig", "-p"):
        pytest.skip("this machine's own cuFile comes first")
    (tmp_path / "bin").mkdir()
    program = shutil.copy(prefix / "bin/headrace", tmp_path / "bin")
    machine = Machine(LD_LIBRARY_PATH=str(BUILD / "fake/cuda"), CUDA_HOME=str(tmp_path))
    arguments = ["load", data, "--route", "cufile-compat", "--size", "1M"]
    assert "`pip install nvidia-cufile" in machine.run(program, *arguments).stderr

    package = tmp_path / "lib/python3.12/site-packages/nvidia/cu13"
    package.mkdir(parents=True)
    (package / "lib").symlink_to(BUILD / "fake/cufile")
    result = machine.run(program, *arguments)
    assert result.returncode == 0, result.stderr
