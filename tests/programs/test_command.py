import json
import os
import pty
import signal
import subprocess

import pytest
from conftest import BUILD


def assert_fails(result, status, *words):
    assert result.returncode == status
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    for word in words:
        assert word in result.stderr


def test_load_reports_what_it_did(machine, target, data, crc32c):
    report = machine.json("load", data, "--checksum", "--raw")
    assert report["target"] == target
    assert report["bytes"] == data.stat().st_size
    assert report["routes"] == {"host" if target == "host" else "staged": report["bytes"]}
    assert report["crc32c"] == f"{crc32c(data.read_bytes()):08x}"
    assert report["seconds"] > 0
    assert any("no GPU" in note for note in report["notes"]) == (target == "host")


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
@pytest.mark.parametrize("command", ["inspect", "verify", "doctor", "load"])
def test_no_output_holds_a_character_that_a_terminal_acts_on(no_gpu, tmp_path, command, form):
    name = "a\u009b2J\u202e\x7fz"
    tensor = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    header = json.dumps({"__metadata__": {name: name}, name: tensor}).encode()
    path = tmp_path / f"{name}.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\1")
    for given in (path, tmp_path / name):  # The second is absent, and so is named in an error.
        result = no_gpu.headrace(command, given, *form)
        assert not set(result.stdout + result.stderr) & set("\u009b\u202e\x7f")
        if not form:
            assert r"a\xc2\x9b2J\xe2\x80\xae\x7fz" in result.stdout + result.stderr
    if form and command == "inspect":
        assert no_gpu.json(command, path)["metadata"] == {name: name}


def test_load_takes_a_part(machine, data, crc32c):
    report = machine.json("load", data, "--checksum", "--offset", "1k", "--size", "1.5 kB")
    assert report["crc32c"] == f"{crc32c(data.read_bytes()[1024:2524]):08x}"
    assert "nothing to load" in machine.json("load", data, "--offset", "1G")["notes"][-1]


def test_an_empty_file_loads_as_zero_bytes(machine, target, tmp_path):
    (tmp_path / "empty").touch()
    report = machine.json("load", tmp_path / "empty", "--checksum")
    assert (report["bytes"], report["crc32c"], report["target"]) == (0, "00000000", target)


def test_a_files_name_stays_text(fake, data):
    odd = data.rename(data.with_name(os.fsdecode(b"{0}\x1b[2J\xff.bin")))
    lines = fake.headrace("load", odd).stdout.splitlines()
    assert lines[0].endswith(r"{0}\x1b[2J\xff.bin' into cuda:0 (Fake GPU)")
    assert "  route   staged" in lines


def test_flags_win_over_variables(fake, data):
    forced = fake.having(HEADRACE_ROUTE="pinned")
    assert list(forced.json("load", data)["routes"]) == ["pinned"]
    assert list(forced.json("load", data, "--route", "packed")["routes"]) == ["packed"]
    assert "staged 1.30 MB" in fake.having(HEADRACE_LOG="1").headrace("load", data).stderr


def test_what_is_not_a_readable_file_is_named(no_gpu, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_fails(no_gpu.headrace("load", tmp_path / "gone"), 1, "gone'", "No such file")
    assert_fails(no_gpu.headrace("load", tmp_path), 1, "no safetensors model")
    assert_fails(no_gpu.headrace("load", tmp_path, "--raw"), 1, "a directory")
    assert_fails(no_gpu.headrace("load", tmp_path / "pipe"), 1, "a pipe")
    # Not even root may read this one.
    assert_fails(no_gpu.headrace("load", "/proc/sys/vm/drop_caches"), 1, "Permission denied")


@pytest.mark.parametrize(
    ("variables", "device", "words"),
    [
        ({"HEADRACE_FAKE_MEMORY": "1000000"}, "auto", "only 1.00 MB of its"),
        ({"HEADRACE_FAKE_VERSION": "11080"}, "cuda:0", "too old: it supports CUDA 11.8"),
        ({"HEADRACE_FAKE_GPUS": "0"}, "cuda:0", "sees no GPU"),
        ({}, "cuda:7", "cuda:0 to cuda:3"),
    ],
)
def test_a_gpu_that_cannot_serve_is_an_error(fake, data, variables, device, words):
    assert_fails(fake.having(**variables).headrace("load", data, "--device", device), 1, words)


def test_only_auto_falls_back_to_the_host(no_gpu, data):
    assert_fails(no_gpu.headrace("load", data, "--device", "cuda"), 1, "cannot use a GPU")
    assert no_gpu.json("load", data, "--device", "cpu")["notes"] == []


def test_more_than_the_host_has_is_refused(no_gpu, data):
    os.truncate(data, 1 << 43)
    assert_fails(no_gpu.headrace("load", data), 1, "are available")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["load"], "PATH"),
        (["load", "x", "--frob"], "--frob"),
        (["load", "x", "--frob"], "`headrace load --help`"),
        (["load", "x", "--device", "gpu"], "'gpu'"),
        (["load", "x", "--route", "fast"], "staged"),
        (["load", "x", "--threads", "-1"], "--threads"),
        (["bench", "--size", "4 parsecs"], "'4 parsecs'"),
        (["bench", "--size", "0"], "at least 1MiB"),
        (["bench", "--size", "0"], "`headrace bench --help`"),
        (["stats", "--count", "0"], "`headrace stats --help`"),
        (["bench", "--state", "hot"], "--state takes cold or warm, not 'hot'"),
        (["bench", "--seconds", "0"], "takes over 0 to 3600 seconds"),
        (["--frob"], "`headrace --help`"),
    ],
)
def test_wrong_usage_exits_with_2(no_gpu, arguments, words):
    assert_fails(no_gpu.headrace(*arguments), 2, words)


def test_no_arguments_print_the_help(no_gpu):
    result = no_gpu.headrace()
    assert (result.returncode, result.stderr) == (2, "")
    assert result.stdout == no_gpu.headrace("--help").stdout
    assert "Examples:" in result.stdout


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("laod", "load"),
        ("docter", "doctor"),
        ("self-test", "selftest"),
        ("benchmark", "bench"),
        ("insp", "inspect"),
        ("VERIFY", "verify"),
        ("frobnicate", "--help"),
        ("", "--help"),
    ],
)
def test_a_mistyped_command_gets_a_suggestion(no_gpu, typed, meant):
    assert_fails(no_gpu.headrace(typed, "x"), 2, f"no command '{typed}'", f"`headrace {meant}`")


def test_a_signed_url_in_place_of_a_command_is_not_repeated(no_gpu):
    result = no_gpu.headrace("https://example.invalid/model?signature=PRIVATE")
    assert_fails(result, 2, "no command")
    assert "PRIVATE" not in result.stderr


def test_an_error_is_one_json_document_too(no_gpu, tmp_path):
    result = no_gpu.headrace("load", tmp_path / "gone", "--json")
    assert (result.returncode, json.loads(result.stdout)["error"]["code"]) == (1, "not_found")


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_stops_the_load(fake, data):
    os.truncate(data, 1 << 30)
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [BUILD / "bin/headrace", "load", data, "--checksum", "--threads", "1"],
        env=fake.having(HEADRACE_FAKE_MEMORY=str(2 << 30)).environment,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        assert b"of 1.07 GB" in os.read(screen, 200)
        process.send_signal(signal.SIGINT)
    os.close(screen)
    assert process.returncode == -signal.SIGINT
