"""What the doctor hands to people: its text and its bundle."""

import gzip
import io
import json
import tarfile

import pytest
from conftest import Machine
from made_up import (
    DRIVE,
    GPU,
    NVIDIA_FS,
    SWITCH,
    MadeUp,
    doctor,
    finding,
    having,
    seen,
    unpack,
)


@pytest.fixture
def m(tmp_path):
    return MadeUp(tmp_path / "machine")


def test_people_get_the_verdict_first_and_the_topology_last(m):
    m.mount("ext4")
    seen({"gpu.0.nvlinks": "NVSwitch NVSwitch"})(m)
    lines = Machine().headrace("doctor", "--sysroot", m.root).stdout.splitlines()
    assert lines[0] == "'/data' to cuda:0: route staged, without GDS (predicted, not tested)"
    assert lines[1].startswith("Fix first: data=ordered is not given explicitly")
    assert lines[lines.index("Topology") + 1 :] == [
        "  pci0000:16  NUMA node 0, CPUs 0-31",
        "    0000:16:01.0  bridge, 32 GT/s x16",
        "      0000:17:00.0  bridge, 32 GT/s x16",
        "        0000:18:00.0  bridge, 32 GT/s x16",
        f"          {GPU}  gpu, 32 GT/s x16, cuda:0, NVIDIA H100, NVLink: 2 to NVSwitch",
        "        0000:18:01.0  bridge, 32 GT/s x16",
        f"          {DRIVE}  nvme, 32 GT/s x4, holds '/data'",
    ]


def test_people_are_sent_to_a_wrong_byte_before_a_lack_of_gds(m):
    seen({"path.0": "/", "path.1": "/data", "path.1.cuda:0.read.error": "byte 7 arrived wrong"})(m)
    lines = Machine().headrace("doctor", "--sysroot", m.root).stdout.splitlines()
    assert lines[2] == "Fix first, for /data, cuda:0: A test transfer failed"


def test_people_are_sent_to_what_can_be_mended_before_a_geforce(m):
    m.mount("ext4")
    m.add_gpu((*SWITCH, "0000:18:02.0", "0000:1a:00.0"), model="NVIDIA GeForce RTX 3090")
    lines = Machine().headrace("doctor", "/data", "--sysroot", m.root).stdout.splitlines()
    assert lines[1].startswith("Fix first, for /data: data=ordered")


def test_people_read_a_finding_once_for_all_gpus(m):
    other = "0000:1d:00.0"
    m.add_gpu((*SWITCH, "0000:18:02.0", other))
    text = Machine().headrace("doctor", "/data", "--sysroot", m.root).stdout
    assert text.count("BAR1 has") == 2
    assert f"bar1 ({GPU}; {other}): BAR1 has room\n         BAR1 has 131072 MiB\n" in text
    assert all(f"{gpu}: NVIDIA H100 80GB HBM3 at {gpu};" in text for gpu in (GPU, other))


def test_people_are_told_why_a_route_is_unknown(m):
    m.remove("proc/self/mountinfo")
    text = Machine().headrace("doctor", "--sysroot", m.root).stdout
    assert text.startswith(f"'/' to {GPU}: the route is unknown. Cannot see the file system\n")


def test_a_bundle_holds_no_names_or_serial_numbers(m, tmp_path):
    m.write("proc/sys/kernel/hostname", "Tern-04.corp.example\n")
    # Two users are named like words that the rules go by.
    users = ["wren", "nvidia", "data"]
    m.write("etc/passwd", "".join(f"{name}:x:1001:1001::/:/bin/sh\n" for name in users))
    m.mount("ext4", "rw,data=ordered", point="/srv/wren_runs")
    table = (m.root / "proc/self/mountinfo").read_text()
    nfs = "50 29 0:60 /lark /home/lark rw - nfs filer9:/lark rw,addr=192.0.2.9,username=lark\n"
    smb = "51 29 0:61 / /mnt/osprey rw - cifs //osprey/share rw\n"
    numbered = "52 29 0:62 / /media/1 rw - tmpfs tmpfs rw\n"
    m.write("proc/self/mountinfo", table + nfs + smb + numbered)
    m.write(f"{NVIDIA_FS}/stats", f"GPU {GPU} uuid:5e0c1a7b-1111-2222-3333-0123456789ab : x=0\n")
    m.write(
        "etc/cufile.json",
        '// By Wren\n{"logging": {"dir": "/home/finch/logs"},\n'
        '"properties": {"rdma_dev_addr_list": ["192.0.2.17", "2001:db8::17", "ib-egret"],\n'
        '"rdma_dc_key": "0xc0ffee42"}}',
    )
    log = [
        " ERROR  tern-04 filer9 wwid:nvme.144d-S5GXNF0R123456,fsid:e23f58",
        " DEBUG  sysfs attribute found wwid t10.ATA Samsung SSD S5GXNF0R123456",
        " DEBUG  wwid entry: nvme.144d-S5GXNF0R123456",
        " DEBUG  wwid: S5GXNF0R123456",
        " DEBUG  gid: 5e0c1a7b",
        " DEBUG  cannot reach 192.0.2.44.",
    ]
    m.write("cufile.log", "\n".join(log))
    m.observe({"child.log": "\\012".join(log)})
    seen({"path.0": "/srv/wren_runs/a", "env.CUFILE_LOGFILE_PATH": "/users/heron/log"})(m)
    report = doctor(m.root, "--bundle", tmp_path / "bundle.tar.gz")

    with tarfile.open(tmp_path / "bundle.tar.gz") as archive:
        assert {(member.uname, member.uid) for member in archive} == {("", 0)}
        archive.fileobj.seek(0)
        everything = archive.fileobj.read().decode().lower()
    secrets = "tern-04 corp.example wren lark finch heron filer9 forge7 192.0.2. 2001:db8"
    for secret in f"{secrets} s5gxnf0r 5e0c1a7b e23f58 ffffffff81 osprey egret c0ffee42".split():
        assert secret not in everything
    again = doctor(unpack(tmp_path / "bundle.tar.gz") / "headrace-machine", "--require", "gds")
    assert having(again, "ok", "warn") == having(report, "ok", "warn")
    assert again["topology"] == report["topology"]


def bundle_of(m):
    report = doctor(m.root, "/data", "--bundle", m.root.parent / "bundle.tar.gz")
    return report, gzip.decompress((m.root.parent / "bundle.tar.gz").read_bytes()).decode()


def test_a_bundle_keeps_names_that_a_tar_header_cannot_hold(m):
    name = "n" * 120
    m.write(f"{name}/meminfo", "MemTotal: 1 kB\n")
    (m.root / "proc/meminfo").unlink(missing_ok=True)
    (m.root / "proc/meminfo").symlink_to(f"../{name}/meminfo")
    bundle_of(m)
    with tarfile.open(m.root.parent / "bundle.tar.gz") as archive:
        assert archive.getmember("headrace-machine/proc/meminfo").linkname == f"../{name}/meminfo"
        assert archive.extractfile(f"headrace-machine/{name}/meminfo").read() == b"MemTotal: 1 kB\n"


@pytest.mark.parametrize("host", ["gannet-7", "402719583316"])
def test_the_hosts_name_stays_out_of_a_bundle(m, host):
    m.write("proc/sys/kernel/hostname", f"{host}\n")
    m.write("cufile.log", f" ERROR  cufio:1 Host {host} with 16 CPUs\n")
    _, bundle = bundle_of(m)
    assert ("cufio:1 Host" in bundle, host in bundle) == (True, False)


@pytest.mark.parametrize(
    "line",
    [
        "GET https://example.org/a.bin?X-Amz-Signature=PRIVATE&b=1 failed",
        "cannot open 'ftp://ann:PRIVATE/;x@example.org/a'",
        "cannot open /mnt/https:/example.org/a?sig=PRIVATE",
        "AWS_SECRET_ACCESS_KEY=PRIVATE",
        "Authorization: Bearer PRIVATE",
        'reply {"sessionToken":"PRIVATE"}',
        "run with --password PRIVATE",
        "dc key:PRIVATE",
    ],
)
def test_secrets_in_a_log_reach_neither_bundle_nor_report(m, line):
    m.write("cufile.log", f" ERROR  cufio:1 {line}\n ERROR  cufio:2 Unsupported block device\n")
    seen({"child.log": f" ERROR  cufio:3 {line}"})(m)
    report, bundle = bundle_of(m)
    assert "cufio:1" in finding(report, "log-other")["evidence"]
    assert "PRIVATE" not in bundle + json.dumps(report)
    assert all(kept in bundle for kept in ("cufio:1", "cufio:3", "Unsupported block device"))


SECRET_SETTINGS = r"""{"logging": {"dir": "https:\/\/example.org\/logs?sig=PRIVATE",
"level": "WARN"},
"store": {"token": "PRIVATE", "pin_key": 90210, "unheard_of": ["a \" PRIVATE"]},
"properties": {"max_direct_io_size_kb": 64,
"rdma_dc_key": "0xPRIVATE"}}
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("64,", "64"),
        ('dc_key":', 'dc_key"'),
        ('dc_key"', "dc_key"),
        ('"0xPRIVATE"', "0xPRIVATE"),
    ],
    ids=["sound", "lost comma", "lost colon", "lost quote", "bare word"],
)
def test_secrets_in_settings_stay_out_of_a_bundle_even_if_the_file_is_broken(m, tmp_path, old, new):
    m.write("etc/cufile.json", SECRET_SETTINGS.replace(old, new))
    m.write("proc/cmdline", "iommu=pt user-data=PRIVATE\n")
    seen({"env.CUFILE_STORE_TOKEN": "PRIVATE", "env.CUFILE_STORE": "s3://b/k?a=PRIVATE"})(m)
    report, bundle = bundle_of(m)
    assert ("PRIVATE" in bundle, "90210" in bundle) == (False, False)
    assert all(kept in bundle for kept in ('"level": "WARN"', '_kb": 64', "iommu=pt"))
    assert doctor(unpack(tmp_path / "bundle.tar.gz"))["findings"] == report["findings"]


def archive_of_a_model():
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("llama/model.safetensors"))
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [b"\2\0\0\0\0\0\0\0{}", archive_of_a_model(), b"headrace-machine/notes"],
    ids=["model", "archive", "text"],
)
def test_a_bundle_replaces_no_other_file(m, tmp_path, content):
    (path := tmp_path / "mine.tar.gz").write_bytes(content)
    result = Machine().headrace("doctor", "--sysroot", m.root, "--bundle", path)
    assert (result.returncode, path.read_bytes()) == (1, content)
    assert "not a bundle" in result.stderr


def test_a_bundle_replaces_an_empty_file_and_an_older_bundle(m, tmp_path):
    (tmp_path / "bundle.tar.gz").touch()
    assert "9.9.9" not in bundle_of(m)[1]
    m.write("proc/sys/kernel/osrelease", "9.9.9\n")
    assert "9.9.9" in bundle_of(m)[1]
