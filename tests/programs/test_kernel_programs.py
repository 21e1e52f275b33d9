import json
import os
import re
import subprocess
import sys

from conftest import BUILD, ROOT

NVRTC = BUILD / "nvidia/nvidia/cuda_nvrtc/lib"


def test_launch_kernel(machine, target, tmp_path):
    path = os.pathsep.join(filter(None, [machine.environment.get("LD_LIBRARY_PATH"), str(NVRTC)]))
    machine = machine.having(LD_LIBRARY_PATH=path, HEADRACE_KERNEL_CACHE=str(tmp_path))
    result = machine.run("examples/launch_kernel")
    assert result.returncode == 0, result.stderr
    assert "scale<float>(const float*, float*, float, unsigned long)" in result.stdout
    assert ("3 * 2 * 0.25 = 1.5\n" in result.stdout) == (target != "host")


def run_python(machine, tmp_path, *arguments):
    variables = {"PYTHONPATH": str(BUILD / "python"), "HEADRACE_KERNEL_CACHE": str(tmp_path)}
    command, environment = [sys.executable, *arguments], machine.environment | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_launch_benchmark_prints_the_time_that_it_stores(fake, tmp_path):
    # The fake driver runs no kernel of PyTorch's or CuPy's, so they are hidden.
    script = "import runpy, sys; sys.modules.update(torch=None, cupy=None)\n"
    script += f"runpy.run_path({str(ROOT / 'benchmarks/launch.py')!r}, run_name='__main__')"
    flags = ["--launches=9", "--rounds=1", f"--json={tmp_path / 'out'}"]
    output = run_python(fake, tmp_path, "-c", script, *flags)
    ((name, seconds),) = json.loads((tmp_path / "out").read_text()).items()
    assert name == "Headrace, hr.Array"
    assert re.search(rf"{name} +{seconds * 1e6:.2f} us\n", output)


def test_the_launch_benchmark_catches_wrong_values(fake, tmp_path):
    script = f"""
import runpy, pytest
launch = runpy.run_path({str(ROOT / "benchmarks/launch.py")!r})
idle = launch["Contender"](launch=lambda: None, result=lambda: [0.0])
print(pytest.raises(ValueError, launch["seconds_per_launch"], idle, 1, [2.0]).value)"""
    assert run_python(fake, tmp_path, "-c", script) == "a kernel gave wrong values\n"
