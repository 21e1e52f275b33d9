"""How the doctor reads a machine's files: logs, settings, and garbled ones."""

import os
import random

import pytest
from conftest import Machine
from made_up import GPU, GPU_FOLDER, NAMESPACE, NVIDIA_FS, P2PDMA, MadeUp, doctor, finding, having


@pytest.fixture
def m(tmp_path):
    return MadeUp(tmp_path / "machine")


def test_good_news_in_a_log_is_no_error(m):
    m.write(
        "cufile.log",
        " [pid=7 tid=7] NOTICE  cufio-fs:1 drive integrity check capability not present. Ok\n"
        " [pid=7 tid=7] INFO   cufio-fs:2 Found cached Volume Attributes for device: 259:1\n",
    )
    assert finding(doctor(m.root, "/data"), "log")["status"] == "ok"


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ("mount option not found in mount table data device: /dev/nvme0n1", "log-ext4-mode"),
        ("Unsupported block device: /dev/dm-0", "log-block-device"),
        ("udev property not found: ID_FS_USAGE nvme0n1", "log-udev"),
        ("NVMe Driver not registered with nvidia-fs!!!", "log-storage-driver"),
        ("Inc-bar-usage failed: size 9 remaining bytes 1", "log-bar1"),
        ("nvidia-fs MAP ioctl failed : ioctl_return: -22 ioctl_ret: -1", "log-pinning"),
        ("pci_p2pdma not supported errornum: 801", "log-p2pdma"),
        ("write failed, ret -5", "log-iommu"),
        ("nvme0n1 with drive integrity check capalibility not supported!!", "log-metadata"),
        ("something new", "log-other"),
    ],
)
def test_errors_in_a_log_are_explained(m, tmp_path, message, name):
    line = f" 03-02-2026 10:00:01:5 [pid=7 tid=7] ERROR  cufio:1 {message}\r\n"
    (tmp_path / "log").write_text(line + " [pid=7 tid=7] INFO   cufio:2 all is well\n" + line)
    report = doctor(m.root, "/data", "--log", tmp_path / "log")
    assert having(report, "warn", "fail") == [name]
    assert finding(report, name)["evidence"] == f"2 lines, the last: {line.strip()}"


def test_settings_as_people_save_them_read_like_clean_ones(m):
    m.write("etc/cufile.json", '{\n\n"properties": {"force_compat_mode": true}}')
    clean = doctor(m.root, "/data")
    m.write(
        "etc/cufile.json",
        '\ufeff{ // "a": [\r\n "logging": {"dir": "/var//log/*"}, /* }\r\n'
        '*/ "properties": {"force_compat_mode": true, // why\r\n},}\r\n',
    )
    assert doctor(m.root, "/data") == clean
    assert "line 3" in finding(clean, "settings")["evidence"]


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        (
            '{"properties": {\n// x\n"use_p2pdma": 1}}',
            "settings-keys",
            "line 3: properties.use_p2p",
        ),
        ('{\n"properties": {\n"a" 1}}', "settings", "line 3"),
        ("[" * 100_000, "settings", "too deeply"),
        (" " * (2 << 20), "settings", "larger than 1 MiB"),
    ],
    ids=["unknown key", "syntax", "deep", "huge"],
)
def test_bad_settings_are_located(m, text, name, words):
    m.write("etc/cufile.json", text)
    assert words in finding(doctor(m.root, "/data"), name)["evidence"]


def test_a_machine_that_shows_nothing_is_unknown(tmp_path):
    report = doctor(tmp_path)
    assert report["verdicts"][0]["route"] == "unknown"
    assert having(report, "warn", "fail") == []


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


def make_loop(path):
    path.unlink()
    path.symlink_to(path.name)


@pytest.mark.parametrize(
    "garble",
    [
        lambda path: path.write_bytes(b"\0" + random.Random(1).randbytes(300)),
        lambda path: path.write_text("{} what - 99999999999999999999\n"),
        lambda path: path.write_text(""),
        make_pipe,
        make_loop,
    ],
    ids=["binary", "words", "empty", "pipe", "loop"],
)
@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("proc/sys/kernel/osrelease", "platform"),
        ("proc/driver/nvidia/version", "open-module"),
        (f"proc/driver/nvidia/gpus/{GPU}/information", "gpu"),
        (f"{NVIDIA_FS}/version", "nvidia-fs"),
        ("proc/self/mountinfo", "file-system"),
        (f"{NAMESPACE}/../transport", "block-device"),
        (f"{GPU_FOLDER}/resource", "bar1"),
    ],
)
def test_a_garbled_file_gives_unknown(m, garble, path, name):
    garble(m.root / path)
    report = doctor(m.root, "/data")
    assert finding(report, name)["status"] == "unknown"
    assert having(report, "warn", "fail") == []


def test_no_mix_of_cut_and_swapped_files_crashes(m):
    m.use_raid()
    m.settings(P2PDMA)
    m.start_cuda()
    files = {path: path.read_bytes() for path in sorted(m.root.rglob("*")) if path.is_file()}
    draw = random.Random(2)
    for _ in range(30):
        chosen = draw.sample(list(files), 25)
        for path in chosen:
            text = draw.choice([files[path], *draw.sample(list(files.values()), 1)])
            path.write_bytes(text[: draw.randint(0, len(text))] + draw.choice([b"", b"\xff\n"]))
        result = Machine().headrace("doctor", "/data", "--sysroot", m.root)
        assert (result.returncode in (0, 1), result.stderr) == (True, "")
        for path in chosen:
            path.write_bytes(files[path])


def test_links_do_not_lead_out_of_a_saved_machine(m):
    for target in ("/proc/version", "../" * 30 + "proc/version"):
        m.remove("etc/cufile.json")
        (m.root / "etc/cufile.json").symlink_to(target)
        assert "defaults" in finding(doctor(m.root, "/data"), "settings")["summary"]
        (m.root / "etc/cufile.json").unlink()
