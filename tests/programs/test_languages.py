"""The C API as a C program sees it, the Rust crate and the Julia module."""

import json
import os
import re
import runpy
import shutil
import ssl
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from conftest import BUILD, ROOT

HEADER = ROOT / "include/headrace/headrace.h"
Web = runpy.run_path(str(ROOT / "tests/python/web.py"))["Web"]
# Julia keeps what it compiles in the first depot, which would be in the home folder.
SETTINGS = {
    "HEADRACE_LIB_DIR": str(BUILD / "lib"),
    "JULIA_DEPOT_PATH": f"{BUILD / 'julia-depot'}:",
    "no_proxy": "*",
}


def output_of(machine, *command, **options):
    result = machine.having(**SETTINGS).run(*command, **{"timeout": 600} | options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def program(name, how_to_get_it):
    path = shutil.which(name) or shutil.which(name, path=ROOT / "build" / name / "bin")
    if path is None:
        pytest.skip(f"there is no {name}: {how_to_get_it}")
    return path


@pytest.fixture
def cargo():
    return program("cargo", "`scripts/setup test` installs it")


@pytest.fixture
def in_crate():
    return ["--quiet", "--manifest-path", ROOT / "rust/Cargo.toml", "--target-dir", BUILD / "rust"]


@pytest.fixture
def julia():
    path = program("julia", "`scripts/setup test` installs it where there is micromamba")
    # Optimising would take most of these tests' time.
    return [path, "--startup-file=no", "-O0", f"--project={ROOT / 'julia'}"]


@pytest.fixture
def url(data):
    with Web() as server:
        yield server.put("data", data.read_bytes())


@pytest.fixture
def weights():
    generator = np.random.default_rng(1)
    return {"ids": np.arange(5), "w": generator.standard_normal((30, 7), "float32")}


@pytest.fixture
def sources(weights, web, no_gpu, tmp_path):
    """The weights in each kind of source. Headrace wrote only the compressed one."""
    import torch

    file, folder = tmp_path / "file.safetensors", tmp_path / "shards"
    safetensors.numpy.save_file(weights, file)
    folder.mkdir()
    shards = {name: f"{name}.safetensors" for name in weights}
    for name, shard in shards.items():
        safetensors.numpy.save_file({name: weights[name]}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    # A column-major matrix must arrive in C order too.
    state = {name: torch.from_numpy(np.asfortranarray(array)) for name, array in weights.items()}
    torch.save(state, tmp_path / "state.pt")
    np.savez_compressed(tmp_path / "arrays.npz", **weights)
    output_of(no_gpu, "examples/convert_model_c", file, tmp_path / "file.hrz")
    url = web.put("file.hrz", (tmp_path / "file.hrz").read_bytes())
    others = [tmp_path / name for name in ("state.pt", "arrays.npz", "file.hrz")]
    return [file, folder, *others, url]


def test_c_loads_each_kind_of_source_and_saves_it(machine, sources, weights, tmp_path):
    expected = weights | {"w": weights["w"].astype("float16")}
    for number, source in enumerate(sources):
        saved = tmp_path / f"{number}.safetensors"
        output_of(machine, "examples/convert_model_c", source, saved, "float16")
        np.testing.assert_equal(safetensors.numpy.load_file(saved), expected)


def test_c_saves_metadata_through_a_compressed_file(machine, weights, tmp_path):
    first, second, third = (tmp_path / name for name in ("1.safetensors", "2.hrz", "3.safetensors"))
    safetensors.numpy.save_file(weights, first, {"author": "Zoë"})
    output_of(machine, "examples/convert_model_c", first, second)
    output_of(machine, "examples/convert_model_c", second, third)
    with safetensors.safe_open(third, "numpy") as saved:
        assert saved.metadata()["author"] == "Zoë"
        np.testing.assert_equal(saved.get_tensor("w"), weights["w"])


def test_rust_loads_each_kind_of_source(cargo, in_crate, machine, sources, weights, crc32c):
    output = output_of(machine, cargo, "run", "--example", "load_model", *in_crate, *sources)
    expected = [
        f"{name} {array.dtype} {list(array.shape)} {crc32c(array.tobytes()):08x}"
        for name, array in weights.items()
    ]
    assert output.splitlines() == expected * len(sources)


def test_the_c_example_reads_a_file(machine, data, crc32c):
    output = output_of(machine, "examples/read_file_c", data)
    assert f"CRC-32C {crc32c(data.read_bytes()):08x}" in output


def test_the_c_example_reads_a_url(machine, url, data, crc32c):
    output = output_of(machine, "examples/read_file_c", url)
    assert f"CRC-32C {crc32c(data.read_bytes()):08x}" in output


def test_the_library_exports_just_the_functions_of_the_header():
    declared = set(re.findall(r"^\w.* (headrace_\w+)\(", HEADER.read_text(), re.MULTILINE))
    symbols = subprocess.check_output(["nm", "-D", BUILD / "lib/libheadrace.so"], text=True)
    assert set(re.findall(r" T (headrace_\w+)", symbols)) == declared


def test_the_crate_passes_its_tests(cargo, in_crate, machine):
    output = output_of(machine, cargo, "test", "--test", "api", *in_crate)
    assert f"ok. {(ROOT / 'rust/tests/api.rs').read_text().count('#[test]')} passed" in output


def test_misuse_of_the_crate_does_not_compile(cargo, in_crate, no_gpu):
    # Only thus does a stable compiler check that each fails with the error that it names.
    strict = no_gpu.having(RUSTC_BOOTSTRAP="1")
    passed = re.search(r"(\d+) passed", output_of(strict, cargo, "test", "--doc", *in_crate))
    sources = "".join(path.read_text() for path in ROOT.glob("rust/src/*.rs"))
    assert int(passed[1]) >= sources.count("```compile_fail") > 0


def test_the_rust_example_adds_vectors(cargo, in_crate, machine, target):
    command = [cargo, "run", "--example", "add_vectors", *in_crate]
    if target == "host":
        assert "NoDevice" in machine.having(**SETTINGS).run(*command).stderr
    else:
        assert output_of(machine, *command) == "100000 of 100000 sums are right\n"


@pytest.fixture(scope="module")
def user_of_the_crate(tmp_path_factory):
    """A program outside the checkout, and a copy of the crate that has no checkout around it."""
    folder = tmp_path_factory.mktemp("rust")
    shutil.copytree(ROOT / "rust", folder / "crate", ignore=shutil.ignore_patterns("target"))
    (folder / "user/src").mkdir(parents=True)
    shutil.copy(ROOT / "rust/examples/round_trip.rs", folder / "user/src/main.rs")
    (folder / "user/Cargo.toml").write_text(
        '[package]\nname = "user"\nversion = "0.0.0"\nedition = "2021"\n'
        '[dependencies]\nheadrace = { path = "../crate" }\n'
    )
    return folder / "user"


def test_the_crate_runs_outside_the_checkout(cargo, user_of_the_crate, machine, target, tmp_path):
    output = output_of(machine, cargo, "run", "-q", tmp_path / "out", cwd=user_of_the_crate)
    assert f"read back to {target} by" in output
    assert (tmp_path / "out").read_bytes() == struct.pack(f"{1 << 20}I", *range(1 << 20))


def test_the_crate_reads_a_url(cargo, user_of_the_crate, machine, url, data, crc32c):
    (user_of_the_crate / "examples").mkdir(exist_ok=True)
    (user_of_the_crate / "examples/url.rs").write_text("""
        use headrace::*;
        fn main() -> Result<()> {
            let file = File::open(std::env::args().nth(1).unwrap())?;
            let device = if gpu_count()? > 0 { Device::Cuda(0) } else { Device::Host };
            let memory = Buffer::<u8>::zeroed(file.size()? as usize, device)?;
            let (report, memory) = file.read_async(memory, 0, TransferOptions::new()).wait();
            print!("{} {}", report?.bytes(), crc32c(&memory)?);
            Ok(())
        }""")
    command = [cargo, "run", "-q", "--example", "url", url]
    output = output_of(machine, *command, cwd=user_of_the_crate)
    assert output == f"1300001 {crc32c(data.read_bytes())}"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "my prefix"
    subprocess.run(["cmake", "--install", BUILD, "--prefix", folder], check=True)
    return folder


def led_to(machine, variable, folder):
    """The machine with `folder` first in a search path, and no other hint of the library."""
    led = machine.having(**SETTINGS, **{variable: f"{folder}:{os.environ.get(variable, '')}"})
    del led.environment["HEADRACE_LIB_DIR"]
    return led


@pytest.mark.parametrize(
    ("variable", "folder"), [("PKG_CONFIG_PATH", "lib*/pkgconfig"), ("PATH", "bin")]
)
def test_the_crate_finds_an_installed_library(
    cargo, user_of_the_crate, no_gpu, prefix, variable, folder, tmp_path
):
    installed = led_to(no_gpu, variable, next(prefix.glob(folder)))
    result = installed.run(cargo, "run", "-q", tmp_path / "out", cwd=user_of_the_crate)
    assert "read back to host" in result.stdout, result.stderr


def test_a_kernel_of_ones_own_is_built_from_rust(cargo, user_of_the_crate, machine, target):
    """It follows the recipe of docs/reference/rust.md."""
    if not (ROOT / "build/rust-kernel").exists():
        pytest.skip("scripts/rust-kernel has not fetched its compiler")
    examples = user_of_the_crate / "examples"
    (examples / "own").mkdir(parents=True, exist_ok=True)
    (examples / "own/add.rs").write_text("""
        #![no_std]
        #![feature(abi_ptx, stdarch_nvptx)]
        use core::arch::nvptx::{_block_dim_x, _block_idx_x, _thread_idx_x};
        #[no_mangle]
        pub unsafe extern "ptx-kernel" fn add(x: *mut i32, amount: i32, count: u32) {
            let i = _block_idx_x() * _block_dim_x() + _thread_idx_x();
            if i < count {
                *x.add(i as usize) = amount.checked_add(*x.add(i as usize)).expect("overflow");
            }
        }""")
    output_of(machine, ROOT / "scripts/rust-kernel", "add.rs", cwd=examples / "own")
    assert "trap;" in (examples / "own/add.ptx").read_text()
    page = (ROOT / "docs/reference/rust.md").read_text()
    main = re.search(r"```rust [^\n]* gpu\n(.*?)```", page, re.DOTALL)[1]
    main = re.sub(r'r#".*"#', 'include_str!("add.ptx")', main, flags=re.DOTALL)
    (examples / "own/main.rs").write_text(main)
    command = [cargo, "run", "-q", "--example", "own"]
    result = machine.having(**SETTINGS).run(*command, cwd=user_of_the_crate)
    assert "NoDevice" in result.stderr if target == "host" else result.returncode == 0, result


def test_the_crate_names_a_missing_library(cargo, user_of_the_crate, no_gpu, tmp_path):
    result = no_gpu.having(HEADRACE_LIB_DIR=str(tmp_path)).run(
        cargo, "build", cwd=user_of_the_crate
    )
    assert "which has no libheadrace.so. Install Headrace with pip" in result.stderr


def test_the_benchmark_gives_each_language_a_turn_in_every_order(cargo, no_gpu, tmp_path):
    flags = ["--quick", "--device=cpu", f"--folder={tmp_path}", f"--results={tmp_path}/out.json"]
    output = output_of(no_gpu, sys.executable, ROOT / "benchmarks/run.py", "languages", *flags)
    rows = re.findall(r"  C\+\+, (\d+) KiB .* rounds (\d+)\n", output)
    assert rows == [("2048", "6"), ("1024", "6"), ("4", "6")]


def test_the_benchmark_catches_a_language_that_reads_nothing(no_gpu, tmp_path):
    source = "long read_from_rust(char* path, void* memory, long size) { return size; }"
    command = ["cc", "-shared", "-fPIC", "-o", tmp_path / "idle.so", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    arguments = (tmp_path / "idle.so", tmp_path / "file", "host", "1", "0")
    result = no_gpu.run("bin/headrace_benchmark_languages", *arguments)
    assert (result.returncode, result.stderr) == (1, "a contender delivered wrong bytes\n")


def test_the_julia_module_passes_its_tests(julia, machine, target):
    output = output_of(machine, *julia, ROOT / "julia/test/runtests.jl")
    assert ("GPU memory" in output) == (target != "host")


def test_julia_loads_each_kind_of_source_with_the_library_that_the_command_names(
    julia, no_gpu, prefix, sources, weights, tmp_path
):
    shutil.copytree(ROOT / "julia", tmp_path / "copy")  # It has no build beside it.
    script = """using Headrace
        for source in ARGS
            w = Headrace.load(source)["w"]
            println(size(w), " ", bytes2hex(reinterpret(UInt8, vec(w))))
        end"""
    options = [f"--project={tmp_path / 'copy'}", "--compiled-modules=no", "--compile=min"]
    result = led_to(no_gpu, "PATH", prefix / "bin").run(*julia, *options, "-e", script, *sources)
    expected = f"(7, 30) {weights['w'].tobytes().hex()}\n"
    assert result.stdout == expected * len(sources), result.stderr


def test_the_julia_example_multiplies(julia, machine, target):
    size = ["301"] if "fake" in machine.environment.get("LD_LIBRARY_PATH", "") else []
    output = output_of(machine, *julia, "-O2", ROOT / "julia/examples/matvec.jl", *size)
    assert f"all {size[0] if size else 10_000} results are right" in output
    assert ("product on the GPU" in output) == (target != "host")


def test_julias_own_libcurl_trusts_the_systems_authorities(julia, no_gpu, tmp_path):
    unshare = [shutil.which("unshare") or "/bin/false", "--map-root-user", "--mount"]
    bundle = Path("/etc/ssl/certs/ca-certificates.crt")
    if not bundle.exists():
        pytest.skip(f"there is no {bundle}")
    if no_gpu.run(*unshare, "true").returncode != 0:
        pytest.skip("a process cannot have mounts of its own here")
    certificate = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    certificate.write_bytes(subprocess.check_output(command.split(), stderr=subprocess.DEVNULL))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)

    mount = ["sh", "-c", f'mount --bind "$0" {bundle} && exec "$@"', certificate]
    script = """using Downloads, Headrace
        text = zeros(UInt8, 3)
        Headrace.File(file -> read!(file, text), ARGS[1])
        write(stdout, text)"""
    plain = no_gpu.having(no_proxy="*", REQUESTS_CA_BUNDLE="", CURL_CA_BUNDLE="", SSL_CERT_FILE="")
    with Web(context) as server:
        url = server.put("data", b"abc")
        assert output_of(plain, *unshare, *mount, *julia, "-e", script, url) == "abc"


def test_julia_names_a_missing_library(julia, no_gpu, tmp_path):
    elsewhere = no_gpu.having(**SETTINGS | {"HEADRACE_LIB_DIR": str(tmp_path)})
    result = elsewhere.run(*julia, "-e", "using Headrace")
    assert "Install Headrace with pip" in result.stderr
