"""Compiling and loading. These run the real NVRTC, with or without a GPU."""

import ctypes.util
import math
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from kernel_sources import ADD_PTX, TEST_KERNELS
from machine import IS_FAKE
from processes import run_python

import headrace as hr

EMPTY = "__global__ void nothing() {}"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_KERNEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def adds(module, number=int):
    values = np.arange(5, dtype=np.int32)
    module.kernel("add")(hr.InOut(values), number(-7), number(4), threads=4)
    return values.tolist() == [-7, -6, -5, -4, 4]


def test_signatures_come_from_the_source_however_the_kernel_is_declared():
    module = hr.Module("""
        struct Point { float x, y; };
        template <class T> struct Wider { using type = double; };
        namespace image { __global__ void blur(const float* __restrict__ in, uchar4 (*out)[8]) {} }
        extern "C" __global__ void f(const Point* points, size_t count, bool flag) {}
        static __global__ void hidden(Point point, volatile int* const* flags) {}
        template <class T, int N> __global__ void sum(const T*, typename Wider<T>::type* total) {}
    """)
    assert module.kernels == ["f", "hidden", "image::blur"]
    names = [*module.kernels, "sum<short,3>"]
    assert [module.kernel(name).signature for name in names] == [
        "f(const Point*, unsigned long, bool)",
        "hidden(Point, int volatile* const*)",
        "image::blur(const float*, uchar4 (*) [8])",
        "sum<short, 3>(const short*, double*)",
    ]


def test_an_overload_goes_by_its_signature():
    module = hr.Module("__global__ void k(const float*) {}\n__global__ void k(int, int) {}")
    with pytest.raises(hr.ArgumentError, match=r"overloaded.*k\(int, int\)"):
        module.kernel("k")
    assert module.kernel("k(const float *)").signature == "k(const float*)"


def test_an_unknown_name_lists_the_known_ones():
    module = hr.Module(TEST_KERNELS)
    with pytest.raises(hr.ArgumentError, match=r"are add, echo, .* template, give its arguments"):
        module.kernel("scale")
    with pytest.raises(hr.CompileError, match='"flaot" is undefined'):
        module.kernel("scale<flaot>")
    with pytest.raises(hr.ArgumentError, match="variables are weights"):
        module.set("weight", 1)


@pytest.mark.parametrize("use", ["*x = factor;", "*x = get();", "*x = *table[0];"])
def test_a_template_never_gets_a_copy_of_the_modules_variable(use):
    source = f"""
        __device__ float factor;
        {"__device__ float* table[] = {&factor};" if "table" in use else ""}
        __noinline__ __device__ float get() {{ return factor; }}
        template <class T> __global__ void k(T* x) {{ {use} }}
    """
    with pytest.raises(hr.ArgumentError, match=r"uses the variable \w+.*instances"):
        hr.Module(source).kernel("k<int>")
    assert hr.Module(source, instances=["k<int>"]).kernel("k<int>").signature == "k<int>(int*)"


def test_half_bfloat16_and_tensor_core_headers_are_found():
    module = hr.Module("""
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        #include <mma.h>
        #include <cuda/std/limits>
        using namespace nvcuda::wmma;
        __global__ void k(const half* a, __nv_bfloat16 b, float* c) {
          fragment<accumulator, 16, 16, 16, float> sum;
          fill_fragment(sum, float(*a) * float(b) * cuda::std::numeric_limits<float>::epsilon());
          store_matrix_sync(c, sum, 16, mem_row_major);
        }
    """)
    assert module.kernel("k").signature == "k(const __half*, __nv_bfloat16, float*)"


def test_the_c_headers_of_textbook_kernels_are_there():
    names = "assert.h cmath cstdint cstdio cstdlib cstring cuda_runtime.h float.h math.h stdio.h"
    source = "".join(f"#include <{name}>\n" for name in (*names.split(), "stdbool.h"))
    source += """
        static_assert(sizeof(std::uint64_t) == 8 && int8_t(-1) < 0 && FLT_MAX > 3.4e38f, "");
        float twice(float x) { return 2 * x; }
        __global__ void k(float* x, uint n) {
          assert(n < INT_MAX);
          printf("%f", n ? std::sqrt(twice(*x)) * M_PI : INFINITY);
        }
    """
    module = hr.Module(source)
    assert (module.kernels, module.log) == (["k"], "")


@pytest.mark.parametrize("more", ["", "#include <cuda/std/limits>\n#include <cuda/std/cstdint>\n"])
def test_the_limits_and_constants_of_c_have_their_values(more):
    values = {"M_PI_2": math.pi / 2, "M_PI_4": math.pi / 4, "M_1_PI": 1 / math.pi}
    values |= {"M_2_PI": 2 / math.pi, "M_2_SQRTPI": 2 / math.sqrt(math.pi)}
    values |= {"M_LN10": math.log(10), "M_LOG2E": math.log2(math.e), "M_LOG10E": math.log10(math.e)}
    claims = [
        f"{name} - {value} < 1e-15 && {value} - {name} < 1e-15" for name, value in values.items()
    ]
    for bits, name in ((8, "CHAR"), (16, "SHRT"), (32, "INT"), (64, "LONG"), (64, "LLONG")):
        signed = "SCHAR" if bits == 8 else name
        claims += [
            f"{top}_MAX == {2 ** (bits - 1) - 1} && {top}_MIN == -{top}_MAX - 1"
            f" && {unsigned}_MAX == {2**bits - 1}u"
            for top, unsigned in ((signed, f"U{name}"), (f"INT{bits}", f"UINT{bits}"))
        ]
    claims += [
        "-INFINITY < -3.4e38f && HUGE_VAL > 1.7e308 && NAN != NAN",
        "SIZE_MAX == size_t(-1)",
        "UINT64_C(1) << 63",
        "ushort(-1) < ulong(-1)",
    ]
    asserts = "".join(f'static_assert({claim}, "");\n' for claim in claims)
    assert not hr.Module(f"#include <stdint.h>\n{more}{asserts}").log


@pytest.mark.parametrize(
    ("code", "name", "words"),
    [
        ("__global__ void k(flaot* x) {}", "k", r'\(1\): error: identifier "flaot" is undefined'),
        ("__global__ void k(half* x) {}", "k", "Add `#include <cuda_fp16.h>`"),
        ("__global__ void k(int n, uint8_t* x) {}", "k", "Add `#include <stdint.h>`"),
        ("__global__ void k(int n, interval_t x) {}", "k", r"interval_t x\) {}`\.?$"),
        ("int main() { float* x; cudaMalloc(&x, 4); }", "k", "Leave out host code"),
        ("__global__ void k() {} int main() { k<<<1, 1>>>(); }", "k", "Leave out host code"),
        ("template <class> __global__ void k() {}", "k<flaot>", "in the name `k<flaot>`"),
        ("int f(int); __global__ void k(int* x) { *x = f(1); }", "k", r"function 'f\(int\)'"),
    ],
)
def test_a_compile_error_leads_with_its_cause(code, name, words):
    with pytest.raises(hr.CompileError) as caught:
        hr.Module(code).kernel(name)
    assert re.search(words, str(caught.value).splitlines()[0])


@pytest.mark.parametrize(
    ("around", "name"),
    [
        ('namespace a\n{ namespace b::c { extern "C" %s } }', "k"),
        ('__device__ float k(float x) { return x; } extern "C" %s // No newline.', "k"),
        ('// namespace old {\nnamespace a { extern "C" %s }', "k"),
        ("namespace a { namespace { %s } }", "a::k"),
    ],
)
def test_a_kernel_keeps_its_name_and_types_wherever_it_stands(around, name):
    module = hr.Module(around % "__global__ void k(const float*) {}")
    assert module.kernel(name).signature == f"{name}(const float*)"


def test_a_compile_error_shows_the_users_own_line():
    with pytest.raises(hr.CompileError) as caught:
        hr.Module("__global__ void k(float* x) {\n  int unused;\n\tx[0] = y; // \x1b[2J\n}")
    first, _, log = str(caught.value).partition("\n")
    assert 'kernel.cu(3): error: identifier "y" is undefined, in `x[0] = y;' in first
    assert "1 error detected" in log
    assert "\x1b" not in str(caught.value)


def test_warnings_are_kept(cache):
    for _ in ("compiled", "recalled"):
        assert "kernel.cu(1): warning" in hr.Module("__global__ void k() { int unused; }").log


@pytest.mark.parametrize(
    ("code", "options", "error", "words"),
    [
        ("#include <vector>", {}, hr.CompileError, "cuda/std"),
        ("#include <cuda_fp3.h>", {}, hr.CompileError, "pip install nvidia-cuda-nvrtc"),
        (EMPTY, {"flags": ["--fast"]}, hr.CompileError, "--fast"),
        (EMPTY, {"flags": "-DX"}, TypeError, "flags must be a list"),
        (EMPTY, {"flags": ["-arch=sm_80"]}, ValueError, "`architecture`"),
        (EMPTY, {"architecture": "hopper"}, hr.CompileError, "architecture"),
        (EMPTY, {"include_folders": ["/no/such"]}, FileNotFoundError, "/no/such"),
        (EMPTY, {"device": "cuda:99"}, hr.NoDeviceError, "GPU"),
        ("kernels.cu", {}, ValueError, "name of a file"),
        (TEST_KERNELS.with_name("none.cu"), {}, FileNotFoundError, "none.cu"),
        (TEST_KERNELS.parent, {}, IsADirectoryError, "fake"),
        (EMPTY.encode("utf-16"), {}, hr.FormatError, "UTF-16"),
        (ADD_PTX[:-10], {}, hr.FormatError, "cut short"),
        (None, {}, TypeError, "the code must be"),
    ],
)
def test_bad_input_is_named(code, options, error, words):
    with pytest.raises(error, match=words):
        hr.Module(code, **options)


def test_a_file_saved_on_windows_compiles(tmp_path):
    path = tmp_path / "my kernels.cu"
    path.write_bytes(b"\xef\xbb\xbf#define N \\\r\n 2\r\n__global__ void k(int (*x)[N]) {}\r\n")
    assert hr.Module(path).kernel("k").signature == "k(int (*) [2])"


def test_profilers_find_the_lines_of_a_source_that_was_a_string(cache):
    source = "__global__ void k(int* x) { *x = 1; }"
    ptx = hr.Module(source, architecture="compute_80").image.decode()
    (saved,) = cache.glob("*.cu")
    assert ".loc" in ptx
    assert f'"{saved}"' in ptx
    assert saved.read_text() == source
    assert b".debug_line" in hr.Module(source).image


def test_the_cache_is_used_and_survives_damage(cache):
    image = hr.Module(EMPTY).image
    (record,) = cache.glob("*.code")
    whole, inode = record.read_bytes(), record.stat().st_ino
    assert hr.Module(EMPTY).image == image
    assert record.stat().st_ino == inode  # A second compilation would have replaced it.
    for damaged in (b"", whole[:-50], whole[:-50] + bytes(49) + b"x"):
        record.write_bytes(damaged)
        assert hr.Module(EMPTY).kernels == ["nothing"]
        assert record.read_bytes() != damaged


@pytest.mark.parametrize("setting", ["", "/proc/no-room"])
def test_compiling_needs_no_cache(setting, monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_KERNEL_CACHE", setting)
    monkeypatch.chdir(tmp_path)
    assert hr.Module(EMPTY).kernels == ["nothing"]
    assert os.listdir() == []  # noqa: PTH208


@pytest.mark.parametrize("way", ["beside", "folder", "flag", "macro"])
def test_the_cache_sees_a_changed_header(way, cache, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/outer.h").write_text('#include "inner.h"')
    include = '#define H "lib/outer.h"\n#include H' if way == "macro" else '#include "lib/outer.h"'
    code = f"{include}\n__global__ void k(Number) {{}}"
    if way in ("beside", "macro"):
        (tmp_path / "k.cu").write_text(code)
        code = tmp_path / "k.cu"
    options = {"folder": {"include_folders": [tmp_path]}, "flag": {"flags": [f"-I{tmp_path}"]}}
    for number in ("int", "char"):
        (tmp_path / "lib/inner.h").write_text(f"using Number = {number};")
        assert hr.Module(code, **options.get(way, {})).kernel("k").signature == f"k({number})"


def test_the_cache_sees_changed_macros_whose_names_may_be_short(cache):
    for number in ("int", "char"):
        module = hr.Module("__global__ void k(T) {}", flags=[f"-DT={number}"])
        assert module.kernel("k").signature == f"k({number})"


@pytest.mark.gpu
def test_ptx_from_another_language_runs(tmp_path):
    (tmp_path / "add.ptx").write_text(ADD_PTX)
    for code in (ADD_PTX, tmp_path / "add.ptx", ADD_PTX.encode() + b"\0"):
        module = hr.Module(code)
        assert module.kernels == ["add"]
        assert adds(module)
    with pytest.raises(hr.SignatureError, match=r"add\(64-bit integer or array, 32-bit integer"):
        module.kernel("add")(None, 1.5, 1, threads=1)


@pytest.mark.gpu
def test_a_cubin_runs_and_wants_typed_numbers_where_it_has_no_types():
    module = hr.Module(hr.Module(TEST_KERNELS).image)
    assert module.kernel("product").signature == "product(float*, float*, float*)"
    assert adds(module, np.int32)
    with pytest.raises(hr.SignatureError, match="typed number of 4 bytes"):
        adds(module, int)
    module.set("weights", np.float32([1, 2, 3, 4]))
    assert module.get("weights").view(np.float32).tolist() == [1, 2, 3, 4]


def test_a_cut_cubin_never_reaches_the_driver():
    image = hr.Module(TEST_KERNELS).image
    for size in (5, 64, len(image) // 2, len(image) - 1):
        with pytest.raises(hr.FormatError, match="cut short"):
            hr.Module(image[:size])


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="there is no CUDA toolkit")
@pytest.mark.unsanitized
def test_a_fatbin_runs_compressed_or_not(tmp_path):
    def fatbin(*flags):
        path, chip = tmp_path / "kernels.fatbin", "sm_80" if IS_FAKE else "native"
        command = ["nvcc", "-fatbin", f"-arch={chip}", *flags, "-o", path, TEST_KERNELS]
        subprocess.run(command, check=True, timeout=60)
        return path

    path = fatbin()
    assert adds(hr.Module(path), np.int32)
    with pytest.raises(hr.FormatError, match="cut short"):
        hr.Module(path.read_bytes()[:-1])
    path = fatbin("-Xfatbin=-compress-all")
    if IS_FAKE:
        with pytest.raises(hr.UnsupportedError, match=r"compressed.*driver 550"):
            hr.Module(path)
    else:
        assert adds(hr.Module(path), np.int32)


@pytest.mark.gpu
def test_code_that_the_gpu_cannot_run_names_both_sides():
    def load_for_two_generations():
        for chip in ("sm_75", "sm_90"):
            hr.Module(hr.Module(EMPTY, architecture=chip).image)

    with pytest.raises(hr.UnsupportedError, match=r"PTX 99\.1.*of CUDA 1\d\.\d.*Update the driver"):
        hr.Module(ADD_PTX.replace(".version 7.0", ".version 99.1"))
    with pytest.raises(hr.UnsupportedError, match=r"built for sm_\d+.*GPU is sm_\d+. Build them"):
        load_for_two_generations()


@pytest.mark.fake_gpu
def test_without_a_gpu_all_but_the_launch_works():
    code = f"""
        kernel = hr.Module({EMPTY!r}).kernel("nothing")
        for arguments in ([1], []):
            try:
                kernel(*arguments, threads=1)
            except hr.Error as error:
                print(type(error).__name__)
    """
    assert run_python(code, HEADRACE_FAKE_GPUS="0") == ["SignatureError", "NoDeviceError"]


@pytest.mark.fake_gpu
@pytest.mark.unsanitized  # Those suites put NVRTC 12 on the library path, which comes first.
@pytest.mark.parametrize("driver", [12, 13])
def test_nvrtc_is_no_newer_than_the_driver(driver):
    code = f"""
        source = "static_assert(__CUDACC_VER_MAJOR__ == {driver});\\n#include <cuda_bf16.h>"
        print(hr.Module(source + "\\nstatic_assert(sizeof(__nv_bfloat162) == 4);").kernels)
    """
    assert run_python(code, HEADRACE_FAKE_VERSION=f"{driver}000") == ["[]"]


@pytest.mark.fake_gpu
@pytest.mark.unsanitized
def test_a_missing_nvrtc_comes_with_the_line_that_installs_it(tmp_path):
    if ctypes.util.find_library("nvrtc") == "libnvrtc.so.12":
        pytest.skip("NVRTC 12 is on the loader's path")
    code = """
        hr._core.set_package_folders([])
        try:
            hr.Module("")
        except hr.UnsupportedError as error:
            print(error)
    """
    (message,) = run_python(code, CUDA_HOME=str(tmp_path))
    assert "libnvrtc.so.12" in message
    assert "`pip install nvidia-cuda-nvrtc-cu12 " in message
