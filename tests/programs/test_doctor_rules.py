"""The doctor on made-up machines: healthy ones, and each known fault."""

import re
import subprocess

import pytest
from conftest import ROOT, Machine
from made_up import (
    GPU,
    MadeUp,
    after,
    doctor,
    finding,
    having,
    seen,
    unpack,
)
from made_up_cases import (
    FAULTS,
    HEALTHY,
    NO_GPU,
    OBSTACLES,
    WARNINGS,
    file,
    p2pdma,
    setting,
    without,
)


@pytest.fixture
def m(tmp_path):
    return MadeUp(tmp_path / "machine")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_machine_gets_no_complaint(m, name):
    HEALTHY[name](m)
    report = doctor(m.root, "/data", "--require", "gds")
    assert having(report, "warn", "fail") == []
    assert set(having(report, "unknown")) <= {"transfer", "direct-io", "acs"}
    [verdict] = report["verdicts"]
    assert (verdict["route"], verdict["confirmed"], verdict["first_fix"]) == ("gds", False, None)


@pytest.mark.parametrize("name", ["raid0", "p2pdma", "weka"])
def test_no_garbled_file_of_the_kernel_changes_a_finding_but_to_unknown(m, name):
    def claims():
        findings = doctor(m.root, "/data")["findings"]
        return {(each["id"], each["summary"]) for each in findings if each["status"] != "unknown"}

    HEALTHY[name](m)
    m.set_iommu("identity")
    before = claims()
    paths = [path for top in ("proc", "sys") for path in (m.root / top).rglob("*")]
    for path in [path for path in paths if path.is_file() and "_link_" not in path.name]:
        sound = path.read_bytes()
        path.write_text("{} what: - 99999999999999999999\n")
        assert claims() <= before, path
        path.write_bytes(sound)


def check_case(m, case, status, exit_status=0):
    change, (name, cause, fix) = case
    change(m)
    bundle = m.root.parent / "bundle.tar.gz"
    report = doctor(m.root, "/data", "--bundle", bundle, status=exit_status)
    found = finding(report, name)
    assert found["status"] == status
    assert cause in found["summary"]
    assert fix in found["fix"]
    fixes = [each["fix"] for each in report["findings"] if each["status"] != "ok"]
    assert all(re.search("^[^#]", text, re.MULTILINE) for text in fixes)
    # Pasted into zsh, a comment is a command that fails, after all substitutions in it have run.
    assert not re.search(r"(?m)^#.*(`|\$\()", "\n".join(fixes))
    commands = re.sub("(?m)^#.*", "", "\n".join(fixes))
    assert not re.search("reboot|umount|tee [^-]|>|nvme format", commands)
    subprocess.run(["bash", "-n"], input="\n".join(fixes), text=True, check=True)
    assert all(each["evidence"] for each in report["findings"])
    assert f"`{name}`" in (ROOT / "docs/reference/doctor.md").read_text()

    again = doctor(unpack(bundle), "/data", status=exit_status)
    assert [(each["id"], each["status"]) for each in again["findings"]] == [
        (each["id"], each["status"]) for each in report["findings"]
    ]
    return report["verdicts"][0]["route"], report["verdicts"][0]["first_fix"]


@pytest.mark.parametrize("name", OBSTACLES)
def test_an_obstacle_is_the_first_thing_to_fix(m, name):
    assert check_case(m, OBSTACLES[name], "fail") == ("staged", OBSTACLES[name][1][0])
    doctor(m.root, "/data", "--require", "gds", status=1)


@pytest.mark.parametrize("name", WARNINGS)
def test_a_warning_does_not_bar_gds(m, name):
    assert check_case(m, WARNINGS[name], "warn") == ("gds", None)


@pytest.mark.parametrize("name", FAULTS)
def test_a_broken_driver_is_a_failure(m, name):
    assert check_case(m, FAULTS[name], "fail", exit_status=1) == ("host", "driver")


@pytest.mark.parametrize("name", NO_GPU)
def test_a_gpu_that_is_merely_out_of_reach_is_no_failure(m, name):
    assert check_case(m, NO_GPU[name], "fail") == ("host", "driver")


def words_of(fix, *commands):
    """What Bash passes to `commands` when the fix is pasted. Nothing else may run."""
    stubs = "".join(f"{name}() {{ printf '%s\\0' \"$@\" >&2; }}\n" for name in commands)
    script = f"PATH=/absent; EDITOR=vi\n{stubs}{fix}"
    return subprocess.run(["bash", "-c", script], capture_output=True).stderr.decode().split("\0")


def test_the_fix_for_the_keys_is_whole_and_keeps_the_others(m):
    p2pdma(seen({"gpu.0.major": 8}))(m)
    m.write("proc/driver/nvidia/params", 'RegistryDwords: "ForceP2P=0x11; Other=$(1)\'"\n')
    fix = finding(doctor(m.root), "p2pdma-driver")["fix"]
    keys = "Other=$(1)';RMForceStaticBar1=1;RmForceDisableIomapWC=1;ForceP2P=0;"
    line = words_of("sudo() { :; }\n" + fix, "echo")[0]
    assert line == f'options nvidia NVreg_RegistryDwords="{keys}"'


def test_a_users_own_settings_are_edited_without_sudo(m):
    m.write("opt/my job/cufile.json", "{")
    seen({"env.CUFILE_ENV_PATH_JSON": "/opt/my job/cufile.json"})(m)
    fix = finding(doctor(m.root), "settings")["fix"]
    assert words_of(fix, "vi") == ["/opt/my job/cufile.json", ""]


@pytest.mark.parametrize(("path", "is_file"), [("/data/a b", 0), ("/data/a b/weights", 1)])
def test_a_trace_tries_the_routes_of_the_paths_folder(m, path, is_file):
    OBSTACLES["compat for no known reason"][0](m)
    m.observe({"path.0": path, "path.0.file": is_file})
    fix = finding(doctor(m.root), "transfer")["fix"]
    assert words_of(fix, "headrace") == ["verify", "--raw", "/data/a b", ""]


def test_in_a_container_the_hosts_fixes_say_so(m):
    after(file(".dockerenv", ""), MadeUp.unload_nvidia_fs, lambda m: m.mount("ext4"))(m)
    seen({"cufile.problem": "no such file"})(m)
    m.set_iommu("DMA")
    findings = doctor(m.root)["findings"]
    marked = {each["id"] for each in findings if each["fix"].startswith("# On the host, not")}
    assert marked == {"nvidia-fs", "ext4-mode", "other-way", "iommu"}


@pytest.mark.parametrize(
    "forbid",
    [
        setting({"properties": {"allow_compat_mode": False}}),
        seen({"env.CUFILE_ALLOW_COMPAT_MODE": "false"}),
    ],
)
def test_forbidding_compat_mode_matters_where_there_is_no_gds(m, forbid):
    change = after(forbid, lambda m: m.mount("ext4"))
    case = (change, ("compat-mode", "forbidden", "_"))
    assert check_case(m, case, "warn") == ("staged", "ext4-mode")


def test_hooks_that_nothing_shows_are_unknown(m):
    HEALTHY["lustre"](m)
    m.remove("proc/kallsyms")
    assert finding(doctor(m.root, "/data"), "storage-driver")["status"] == "unknown"


@pytest.mark.parametrize("name", ["nvidia-fs", "p2pdma", "weka"])
def test_a_lost_comma_is_the_only_complaint(m, name):
    HEALTHY[name](m)
    m.write("etc/cufile.json", '{"properties": {\n"use_pci_p2pdma": true\n"io_batchsize": 128}}')
    report = doctor(m.root, "/data")
    assert having(report, "warn", "fail") == [report["verdicts"][0]["first_fix"]] == ["settings"]
    assert "line 3: a comma is missing" in finding(report, "settings")["evidence"]


NO_GDS = {
    "no gpu": MadeUp.remove_gpu,
    "no gpu, and no bus": after(
        MadeUp.remove_gpu,
        without("sys/bus"),
        lambda m: m.observe({"cuda.problem": "no NVIDIA driver is installed"}),
    ),
    **{name: OBSTACLES[name][0] for name in ("geforce", "no rdma", "wsl")},
}


@pytest.mark.parametrize("name", NO_GDS)
def test_where_gds_is_impossible_nothing_is_prescribed(m, name):
    after(MadeUp.unload_nvidia_fs, lambda m: m.mount("ext4"), lambda m: m.set_iommu("DMA"))(m)
    m.write("cufile.log", " NOTICE  cufio-drv:1 nvidia-fs.ko driver not loaded\n")
    NO_GDS[name](m)
    report = doctor(m.root, "/data")
    assert [verdict["gds_possible"] for verdict in report["verdicts"]] == [False]
    complaints = [each for each in report["findings"] if each["status"] in ("warn", "fail")]
    assert ["No fix is needed" in each["fix"] for each in complaints] == [True, True]
    text = Machine().headrace("doctor", "/data", "--sysroot", m.root).stdout
    assert text.splitlines()[1].startswith("GDS is impossible: ")
    assert "sudo" not in text


def test_a_hidden_geforce_needs_only_to_be_shown(m):
    after(MadeUp.unload_nvidia_fs, OBSTACLES["geforce"][0], NO_GPU["hidden"][0])(m)
    assert having(doctor(m.root, "/data"), "warn", "fail") == ["driver", "gpu"]


def test_a_wrong_byte_needs_mending_even_where_gds_is_impossible(m):
    after(NO_GDS["wsl"], seen({"path.0.cuda:0.read.error": "byte 7 arrived wrong"}))(m)
    assert doctor(m.root, status=1)["verdicts"][0]["first_fix"] == "transfer"


def test_a_log_from_another_machine_keeps_its_fixes(m, tmp_path):
    m.remove_gpu()
    (tmp_path / "log").write_text(" NOTICE  cufio-drv:1 nvidia-fs.ko driver not loaded\n")
    assert "modprobe" in finding(doctor(m.root, "--log", tmp_path / "log"), "log-nvidia-fs")["fix"]


@pytest.mark.parametrize(("has_statistics", "proof"), [(0, "forbidden"), (1, "statistics")])
def test_the_proof_that_is_named_is_the_one_that_cufile_can_give(m, has_statistics, proof):
    seen({"cufile.statistics": has_statistics, "path.0.cuda:0.read.route": "gds"})(m)
    report = doctor(m.root, "--require", "gds")
    assert having(report, "warn", "fail") == []
    assert proof in finding(report, "transfer")["evidence"]


def test_the_drive_is_shown_to_be_the_bottleneck(m):
    ceiling = finding(doctor(m.root, "/data"), "ceiling")
    assert "drive is the bottleneck" in ceiling["summary"]
    assert re.findall(r"[\d.]+ GB/s", ceiling["evidence"]) == ["15.8 GB/s", "63.0 GB/s"]  # PCIe 5.


def test_the_way_that_was_not_tried_is_summed_up(m):
    OBSTACLES["nvme without hooks"][0](m)
    assert "P2PDMA is not turned on" in finding(doctor(m.root, "/data"), "other-way")["evidence"]


def test_a_direct_transfer_outranks_the_rules(m):
    after(without("run/udev"), seen({"path.0.cuda:0.read.route": "gds"}))(m)
    report = doctor(m.root, "--require", "gds")
    assert report["verdicts"][0]["confirmed"]
    assert (having(report, "fail"), having(report, "warn")) == ([], ["udev"])


def test_a_hang_after_the_read_is_a_failure(m):
    seen({"path.0.cuda:0.read.route": "gds", "child.failure": "hung for 30 s"})(m)
    report = doctor(m.root, status=1)
    assert (having(report, "fail"), report["verdicts"][0]["first_fix"]) == (["trial"], "trial")


def test_each_path_is_judged_with_each_gpu(m):
    far = "0000:99:00.0"
    m.add_gpu(("pci0000:97", "0000:97:01.0", far), node=1, model="NVIDIA GeForce RTX 3090")
    report = doctor(m.root, "/data/models/", "/database")
    assert [(v["path"], v["device"], v["route"], v["first_fix"]) for v in report["verdicts"]] == [
        ("/data/models", GPU, "gds", None),
        ("/data/models", far, "staged", "gpu"),
        ("/database", GPU, "staged", "ext4-mode"),
        ("/database", far, "staged", "gpu"),
    ]
    assert [f["summary"] for f in report["findings"] if f["id"] == "distance"] == [
        "The drive and the GPU are under one PCIe switch",
        f"The drive and the GPU are on different NUMA nodes; {GPU} is nearer",
    ]


@pytest.mark.parametrize("point", ["/my data/$(echo x)'s `a`;", "/a\nb\x1b[2J\\'"])
def test_a_mounts_name_stays_text(m, point):
    escaped = re.sub(r"[ \n\\]", lambda match: f"\\{ord(match[0]):03o}", point)
    m.mount("nfs", "rw,proto=tcp", source="filer:/x", point=escaped)
    fix = finding(doctor(m.root, point), "file-system")["fix"]
    assert words_of(fix, "findmnt", "sudoedit") == ["--mountpoint", point, "/etc/fstab", ""]
    assert "\x1b" not in Machine().headrace("doctor", point, "--sysroot", m.root).stdout
