import contextlib
import fcntl
import json
import os
import pty
import random
import struct
import subprocess
import time
from pathlib import Path

import pytest
from conftest import BUILD
from prometheus_client.parser import text_string_to_metric_families

TABLE_SIZE = 644_864
PID = str(os.getpid())
PLAIN_USER = os.getuid() or 65534


def counters_of(machine, pid):
    result = machine.headrace("stats", str(pid), "--json")
    return json.loads(result.stdout)["processes"][0]["counters"] if result.returncode == 0 else []


@contextlib.contextmanager
def loader(machine, data, command=(BUILD / "bin/headrace",)):
    """A process that has loaded `data`, and stays since its output is a full pipe."""
    drain, output = os.pipe()
    os.write(output, bytes(fcntl.fcntl(output, fcntl.F_GETPIPE_SZ)))
    process = subprocess.Popen([*command, "load", data], env=machine.environment, stdout=output)
    try:
        deadline = time.monotonic() + 60
        while sum(row["bytes"] for row in counters_of(machine, process.pid)) < data.stat().st_size:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        yield process
    finally:
        process.kill()
        process.wait()
        os.close(drain)
        os.close(output)


@contextlib.contextmanager
def table(content, seals=fcntl.F_SEAL_SHRINK):
    """Makes this process publish `content` as its counters."""
    with os.fdopen(os.memfd_create("headrace-counters", os.MFD_ALLOW_SEALING), "wb", 0) as file:
        file.write(content)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        yield file.fileno()


def header(version=3):
    return struct.pack("8sIi48x", b"headrace", version, os.getpid())


def as_a_plain_user(*arguments):
    with (BUILD / "bin/headrace").open("rb") as program:  # Its folder may be closed to others.
        result = subprocess.run(
            [f"/proc/self/fd/{program.fileno()}", *arguments, "--json"],
            pass_fds=[program.fileno()],
            user=PLAIN_USER,
            capture_output=True,
        )
    return json.loads(result.stdout)


def samples_of(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_a_process_is_seen_until_it_is_killed(machine, target, data):
    with loader(machine, data) as process:
        (seen,) = (p for p in machine.json("stats")["processes"] if p["pid"] == process.pid)
        lines = machine.headrace("stats", str(process.pid)).stdout.splitlines()
    route = "host" if target == "host" else "staged"
    (row,) = seen["counters"]
    assert (seen["name"], row["device"], row["route"]) == ("headrace", target, route)
    assert (row["direction"], row["bytes"], row["errors"]) == ("read", data.stat().st_size, 0)
    assert row["operations"] == sum(row["size_bytes"]) == sum(row["latency_nanoseconds"]) > 0
    assert (row["pci_address"] is None) == (target == "host")
    name, device, *rest = lines[1].split()[1:8]
    assert (name, device.split("@")[0]) == ("headrace", target)
    assert rest == [route, "read", "-", "1.30", "MB"]

    assert process.pid not in [p["pid"] for p in machine.json("stats")["processes"]]
    assert "no such process" in machine.headrace("stats", str(process.pid)).stderr


def test_prometheus_reads_the_counters_and_a_name_stays_text(fake, data, tmp_path):
    program = tmp_path / os.fsdecode(b'a"} 1\n\\\xff\x1b[2J')
    program.symlink_to(BUILD / "bin/headrace")
    with loader(fake, data, [program]) as process:
        samples = samples_of(fake.headrace("stats", str(process.pid), "--prometheus").stdout)
        (row,) = counters_of(fake, process.pid)
        assert "\x1b" not in fake.headrace("stats", str(process.pid)).stdout
    last = {sample.name: sample for sample in samples}
    assert last["headrace_bytes_total"].value == data.stat().st_size
    assert last["headrace_bytes_total"].labels["process"] == r'a"} 1\x0a\\xff\x1b[2J'
    assert last["headrace_operation_duration_seconds_count"].value == row["operations"]
    assert last["headrace_operation_duration_seconds_sum"].value == pytest.approx(row["seconds"])
    for sample in samples:
        if sample.name == "headrace_operation_size_bytes_bucket":
            within = (
                n for i, n in enumerate(row["size_bytes"]) if 2**i <= float(sample.labels["le"])
            )
            assert sample.value == sum(within)


def test_a_terminal_is_redrawn_until_the_process_ends(no_gpu, data):
    screen, terminal = pty.openpty()
    shown = b""
    with loader(no_gpu, data) as process:
        command = [BUILD / "bin/headrace", "stats", str(process.pid), "--interval", "0.02"]
        watcher = subprocess.Popen(command, stdout=terminal)
        os.close(terminal)
        while b"0 B/s" not in shown:
            shown += os.read(screen, 4096)
    with contextlib.suppress(OSError):
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert watcher.wait(60) == 0
    assert b"\x1b[2A" in shown
    assert shown.endswith(b"has ended\r\n")


def test_the_speed_is_of_the_last_interval(no_gpu):
    host_read = 128 + 2 * 704
    command = [BUILD / "bin/headrace", "stats", PID, "--count", "2", "--interval", "1"]
    with table(header().ljust(TABLE_SIZE, b"\0")) as memfd:
        os.pwrite(memfd, struct.pack("Q", 7 * 10**12), host_read)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
            watcher.stdout.readline()
            os.pwrite(memfd, struct.pack("Q", 7 * 10**12 + 400 * 10**6), host_read)
            lines = watcher.stdout.read().decode().splitlines()
    assert lines[3].split()[6:9] == ["MB/s", "7.00", "TB"]


def test_the_counters_of_nvidia_fs_are_shown(tmp_path):
    (tmp_path / "nvidia-fs").mkdir()
    (tmp_path / "nvidia-fs/stats").write_text(
        "Reads\t: n=9 err=1 readMiB=72\nGPU 0000:3b:00.0 uuid:1 : Registered_MiB=64 Cache_MiB=2\n"
    )

    def with_module(*command):
        script = 'mount --bind "$0" /proc/driver && exec "$@"'
        own_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
        return subprocess.run([*own_mounts, *command], capture_output=True, text=True)

    if with_module("true").returncode != 0:
        pytest.skip("a process cannot have mounts of its own here")
    shown = with_module(BUILD / "bin/headrace", "stats").stdout
    assert "read   operations 9, MiB 72, errors 1\n  write  operations unknown" in shown
    assert "GPU 0000:3b:00.0  MiB registered 64, in its cache 2" in shown
    assert json.loads(with_module(BUILD / "bin/headrace", "stats", "--json").stdout)[
        "nvidia_fs"
    ] == {
        "counters": {"reads_n": 9, "reads_err": 1, "reads_readmib": 72},
        "gpus": {"0000:3b:00.0": {"registered_mib": 64, "cache_mib": 2}},
    }


def test_only_the_owner_and_root_can_read_and_nobody_can_write(no_gpu, data):
    with loader(no_gpu, data) as process:
        links = Path(f"/proc/{process.pid}/fd").iterdir()
        (memfd,) = (link for link in links if "headrace-counters" in str(link.readlink()))
        with pytest.raises(PermissionError):
            os.truncate(memfd, 0)
        with pytest.raises(PermissionError), memfd.open("r+b", 0) as file:
            file.write(b"x")
        if os.getuid() != 0:
            pytest.skip("only root can become another user")
        refused = as_a_plain_user("stats", str(process.pid))
    assert refused["error"]["code"] == "permission_denied"


def test_a_process_that_was_not_waited_for_has_ended_and_is_not_another_users():
    with subprocess.Popen(["true"], user=PLAIN_USER) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        error = as_a_plain_user("stats", str(process.pid))["error"]
    assert (error["code"], "has ended" in error["message"]) == ("not_found", True)


def test_a_full_dev_shm_harms_nobody(no_gpu, data):
    script = 'mount -t tmpfs -o size=4k full /dev/shm && echo >/dev/shm/all && exec "$@"'
    with_full_shm = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*with_full_shm, "true"], capture_output=True).returncode != 0:
        pytest.skip("a process cannot have mounts of its own here")
    with loader(no_gpu, data, [*with_full_shm, BUILD / "bin/headrace"]) as process:
        assert counters_of(no_gpu, process.pid)[0]["bytes"] == data.stat().st_size


@pytest.mark.parametrize(
    ("address", "shown"),
    [(b"0000:3B:00.0", "cuda:0@3b"), (b"0009:01:00.0", "cuda:0@0009:01"), (b"", "cuda:0")],
)
def test_the_table_tells_gpus_apart_by_address(no_gpu, address, shown):
    first_gpu = 64 + (TABLE_SIZE - 64) // 65
    with table(header().ljust(TABLE_SIZE, b"\0")) as memfd:
        os.pwrite(memfd, address, first_gpu)
        os.pwrite(memfd, b"\1", first_gpu + 64 + 4 * 704)
        assert no_gpu.headrace("stats", PID).stdout.splitlines()[1].split()[2] == shown


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "damaged"),
        (lambda: bytes(TABLE_SIZE), "damaged"),
        (lambda: header() + bytes(1000), "damaged"),
        (lambda: header(version=1), "version 1"),
    ],
)
def test_counters_that_are_not_understood_are_named(no_gpu, content, words):
    with table(content()):
        result = no_gpu.headrace("stats", PID)
        assert (result.returncode, words in result.stderr) == (1, True)
        assert any(PID in note and words in note for note in no_gpu.json("stats")["notes"])


def test_memory_that_is_not_sealed_is_not_read(no_gpu):
    with table(header().ljust(TABLE_SIZE, b"\0"), seals=0):
        assert "publishes none" in no_gpu.headrace("stats", PID).stderr


def test_any_numbers_at_all_give_valid_output(no_gpu):
    noise = random.Random(1).randbytes(20_000)
    with table((header() + noise).ljust(TABLE_SIZE, b"\0")):
        rows = no_gpu.json("stats", PID)["processes"][0]["counters"]
        assert {row["pci_address"] for row in rows} == {None}
        samples = samples_of(no_gpu.headrace("stats", PID, "--prometheus").stdout)
        assert sum(sample.name == "headrace_bytes_total" for sample in samples) == len(rows)
        result = no_gpu.headrace("stats", PID, "--count", "2", "--interval", "0.01")
        assert (result.returncode, result.stdout.count("PID")) == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["python"], "'python' is not a process id"),
        (["0"], "not a process id"),
        (["--interval", "nan"], "takes 0.01 to 3600"),
        (["--count", "0"], "--count"),
        (["--prometheus", "--count", "2"], "print once"),
        (["--prometheus", "--json"], "exclude each other"),
    ],
)
def test_wrong_usage_of_stats_exits_with_2(no_gpu, arguments, words):
    result = no_gpu.headrace("stats", *arguments)
    assert (result.returncode, words in result.stderr) == (2, True)
