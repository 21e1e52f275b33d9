"""tests/run_suite.py, on suites that are made to pass, fail or skip."""

import os
import subprocess
import sys

import pytest
from conftest import BUILD, ROOT

RUN_SUITE = ROOT / "tests/run_suite.py"
PASSES = "def test_passes(): assert True\n"
FAILS = "def test_fails(): assert False\n"
LISTED = "def test_listed(): pytest.skip('there is no real GPU')\n"
UNLISTED = "def test_unlisted(): pytest.skip('there is no cargo')\n"


def run_suite(*arguments, strict=False, **variables):
    variables |= {"HEADRACE_STRICT_SKIPS": str(int(strict)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment = {k: v for k, v in os.environ.items() if k != "HEADRACE_REQUIRE_GPU"} | variables
    command = [sys.executable, RUN_SUITE, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def run_pytest(folder, *sources, strict):
    for number, source in enumerate(sources):
        (folder / f"test_{number}.py").write_text(f"import os, pytest\n{source}")
    return run_suite("pytest", sys.executable, "-m", "pytest", folder, strict=strict)


@pytest.mark.parametrize(
    ("source", "strict", "status", "words"),
    [
        (PASSES + LISTED, True, 0, "Skipped 1 of 2 tests:\n     1  there is no real GPU\n"),
        (PASSES + UNLISTED, False, 0, "1  there is no cargo  (not listed)\n"),
        (PASSES + UNLISTED, True, 1, "skips.txt"),
        (LISTED, True, 77, "Skipped 1 of 1 tests"),
        (UNLISTED, True, 1, "skips.txt"),
        (FAILS + LISTED, False, 1, "1 failed"),
        ("", False, 5, "no tests ran"),
        ("def test_ends(): os._exit(0)", False, 1, "before it wrote its report"),
        ("def test_ends(): os._exit(77)", False, 1, ""),
        ("def test_ends(): os.kill(os.getpid(), 9)", False, 137, "signal 9"),
    ],
)
def test_the_status_follows_from_what_ran(tmp_path, source, strict, status, words):
    result = run_pytest(tmp_path, source, strict=strict)
    assert result.returncode == status, result.stdout + result.stderr
    assert words in result.stdout + result.stderr


def test_a_module_that_is_skipped_whole_counts_with_its_reason(tmp_path):
    source = "pytest.skip('there is no boto3', allow_module_level=True)"
    result = run_pytest(tmp_path, PASSES, source, strict=True)
    assert result.returncode == 1
    assert "1  there is no boto3  (not listed)\n" in result.stdout


def run_gtest(patterns, **variables):
    program = BUILD / "bin/headrace_transfer_tests"
    return run_suite("gtest", program, f"--gtest_filter={patterns}", strict=True, **variables)


def test_a_gtest_suite_that_skips_everything_says_so_with_the_reason():
    result = run_gtest("FewThreads.*", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 77, result.stdout + result.stderr
    assert result.stdout.endswith("  there is no GPU\n")


@pytest.mark.parametrize("patterns", ["*Absent*", "Few*:*Absent*", "Few*-*Absent*", "-*:*Absent*"])
def test_a_pattern_that_matches_no_test_is_named(patterns):
    result = run_gtest(patterns)
    assert result.returncode == 1
    assert result.stderr == "error: no test matches *Absent* in --gtest_filter\n"


def test_a_filter_that_leaves_no_test_fails():
    result = run_gtest("FewThreads.*-Few*")
    assert (result.returncode, result.stderr) == (1, "error: the suite has no tests\n")
