import csv
import datetime
import html
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time

import pytest
from conftest import BUILD
from test_command import assert_fails

QUICK = ("--size", "2MiB", "--seconds", "0.005")
ONE_READ = (*QUICK, "--io", "read", "--state", "warm", "--threads", "2")
ODD_NAME = "=cmd|'<img src=x onerror=alert(1)>\",&amp;{0}"


@pytest.fixture
def disk(no_gpu, tmp_path):
    """A folder that is on a disk."""
    if no_gpu.headrace("bench", tmp_path, *QUICK, "--io", "read", "--state", "cold").returncode:
        pytest.skip("files here cannot be cold")
    return tmp_path


def kinds(survey):
    return [f"{each['state']} {each['operation']}" for each in survey["workloads"]]


def test_each_workload_is_held_against_its_lowest_ceiling(machine, target, disk):
    survey = machine.json("bench", disk, *QUICK)
    assert [(each["path"], each["target"]) for each in survey["files"]] == [(str(disk), target)]
    assert kinds(survey) == [
        f"{state} {io}" for io in ("read", "randread", "write") for state in ("cold", "warm")
    ]
    speeds = {name: entry["bytes_per_second"] for name, entry in survey["ceilings"].items()}
    assert ("link" in speeds) == (target != "host")
    for each in survey["workloads"]:
        storage = "page-cache" if each["state"] == "warm" else "disk"
        if each["operation"] == "randread":
            storage += f"-randread-4k-x{each['threads']}"
        elif each["state"] == "cold":
            storage += f"-{each['operation']}"
        on_the_way = {"link", storage} & set(speeds)
        assert each["limit"] == min(on_the_way, key=speeds.get)
        share = each["bytes_per_second"] / speeds[each["limit"]]
        assert each["share_of_limit"] == pytest.approx(share)
        route = "host" if target == "host" else "staged"
        assert each["routes"] == {route: each["requests"] * each["request_bytes"]}
        assert 0 < each["p50_seconds"] <= each["p99_seconds"] <= each["p999_seconds"]
        assert each["trials"] >= 3
        assert min(each["noise"], each["cpu_seconds_per_gb"]) > 0
    assert list(disk.iterdir()) == []


def test_it_names_the_machine_and_ends_with_the_bottleneck(machine, target):
    flags = ("bench", "/dev/shm", *ONE_READ)
    before = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
    report = machine.json(*flags)
    date = datetime.datetime.strptime(report["date"], "%Y-%m-%dT%H:%M:%S%z")
    assert before <= date <= datetime.datetime.now(datetime.timezone.utc)
    version = machine.headrace("--version").stdout.split()[1]
    assert (report["host"], report["version"]) == (socket.gethostname(), version)
    assert [(each["file_system"], each["drive"]) for each in report["files"]] == [
        ("tmpfs", "unknown")
    ]
    missing = "the drive and PCIe were" if target == "host" else "the drive was"
    sentence = rf"On this machine, warm reads \([^\n]*; {missing} not measured\."
    assert re.fullmatch(sentence, report["bottleneck"])

    for form, end in (([], "\n"), (["--html"], "</p>\n</html>\n")):
        text = machine.headrace(*flags, *form).stdout
        assert "File system tmpfs, drive unknown" in text
        assert re.search(rf"Host {report['host']} with .*, Headrace {version}, \d{{4}}-", text)
        assert re.search(rf"{sentence}{end}\Z", text)


def test_staging_counts_as_host_memory(fake, tmp_path):
    (read,) = fake.json("bench", tmp_path, *ONE_READ)["workloads"]
    assert 2**20 <= read["host_memory_bytes"] <= 2**28


def test_a_sweep_runs_each_combination_that_fits(no_gpu, tmp_path):
    flags = ("--io", "randwrite", "--state", "warm", "--request", "8k, 1M", "--threads", "1,3")
    workloads = no_gpu.json("bench", tmp_path, *QUICK, *flags)["workloads"]
    assert [(each["request_bytes"], each["threads"], "skipped" in each) for each in workloads] == [
        (8192, 1, False),
        (8192, 3, False),
        (2**20, 1, False),
        (2**20, 3, True),
    ]


def test_all_routes_are_run_or_give_their_reason(fake, disk):
    flags = ("--io", "read", "--threads", "2", "--route", "all")
    workloads = fake.json("bench", disk, *QUICK, *flags)["workloads"]
    assert len(workloads) == 7
    for each in workloads:
        if each["requested_route"] in ("gds", "cufile-compat") and "skipped" in each:
            assert "was forced, but" in each["skipped"] or "cufile" in each["skipped"]
        else:
            assert list(each["routes"]) == [each["requested_route"]]


def test_several_paths_and_gpus_run_at_once(fake, data):
    two_gpus = fake.having(HEADRACE_FAKE_GPUS="2")
    survey = two_gpus.json("bench", data, data.parent, *ONE_READ, "--device", "all")
    assert [each["target"] for each in survey["files"]] == ["cuda:0", "cuda:1"]
    assert survey["bytes"] == data.stat().st_size // 4096 * 4096


def test_compare_shows_gds_only_with_proof(fake_gds, disk):
    flags = (*QUICK, "--compare", "--io", "read,write", "--threads", "2")
    workloads = fake_gds.json("bench", disk, *flags)["workloads"]
    assert [list(each["routes"]) for each in workloads] == [["gds"], ["staged"]] * 2
    text = fake_gds.having(HEADRACE_FAKE_CUFILE="compat").headrace("bench", disk, *flags).stdout
    assert re.search(r"GDS on +GDS off.*\ncold read +1 MiB +2 +- +[\d.]+ .B/s +- ", text)
    assert "falls back to compat mode" in text
    assert list(disk.iterdir()) == []


def test_the_engines_own_choice_is_gds_where_that_is_proved(fake_gds, disk):
    survey = fake_gds.json("bench", disk, *QUICK, "--io", "read", "--threads", "2")
    assert [list(each["routes"]) for each in survey["workloads"]] == [["gds"], ["staged"]]


def test_a_users_file_is_only_read(no_gpu, data):
    before = data.read_bytes(), data.stat().st_mtime_ns
    text = no_gpu.headrace("bench", data, *QUICK).stdout
    assert re.search(r"warm read .*% +page cache +host\n", text)
    assert "no writes were measured" in text
    assert_fails(no_gpu.headrace("bench", data, "--io", "randwrite"), 1, "only scratch files")
    assert (data.read_bytes(), data.stat().st_mtime_ns) == before


def test_a_file_with_holes_is_not_passed_off_as_the_disk(no_gpu, disk):
    path = disk / "file"
    path.write_bytes(os.urandom(2**20))
    flags = ("bench", path, *QUICK, "--io", "read", "--state", "cold")
    assert "never written" not in no_gpu.headrace(*flags).stdout
    os.truncate(path, 2**21)
    with path.open("rb") as file:
        if os.lseek(file.fileno(), 0, os.SEEK_HOLE) == 2**21:
            pytest.skip("this file system shows no holes")
    text = no_gpu.headrace(*flags).stdout
    assert "never written" in text
    assert text.endswith("A file with holes cannot show what limits this machine.\n")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_scratch_file(fake, fake_gds, tmp_path, how):
    """A file has a name only where cuFile may need one, and only SIGKILL could leave that."""
    machine, names = (fake, 0) if how == signal.SIGKILL else (fake_gds, 1)
    command = [BUILD / "bin/headrace", "bench", tmp_path, "--size", "1M", "--seconds", "2"]
    with subprocess.Popen(
        [*command, "--state", "warm", "--threads", "4"],
        env=machine.environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            # Threads start when there is a file to work on.
            while process.poll() is None and len(os.listdir(f"/proc/{process.pid}/task")) < 4:  # noqa: PTH208
                time.sleep(0.01)
            assert len(list(tmp_path.iterdir())) == names
        finally:
            process.send_signal(how)
    assert (process.returncode, list(tmp_path.iterdir())) == (-how, [])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--io", "read,trim"], "'trim'"),
        (["--request", "1000"], "multiples of 4KiB"),
        (["--threads", "4,0"], "1 to 256"),
        (["--seconds", "nan"], "--seconds"),
        (["--device", "host,cuda:0"], "the host alone"),
        (["--compare", "--state", "warm"], "--compare"),
        (["--csv", "--html"], "only one of"),
    ],
)
def test_wrong_usage_is_named(no_gpu, flags, words):
    assert_fails(no_gpu.headrace("bench", *flags), 2, words)


def test_it_fails_if_nothing_can_be_measured(no_gpu, tmp_path):
    assert_fails(no_gpu.headrace("bench", tmp_path, *ONE_READ, "--route", "staged"), 1, "the host")
    assert_fails(no_gpu.headrace("bench", tmp_path, "--compare"), 1, "cannot use a GPU")
    assert_fails(no_gpu.headrace("bench", tmp_path / "gone"), 1, "No such file")


def test_csv_keeps_a_name_as_text(no_gpu, tmp_path):
    (tmp_path / ODD_NAME).mkdir()
    text = no_gpu.headrace("bench", ODD_NAME, *ONE_READ, "--csv", cwd=tmp_path).stdout
    (row,) = csv.DictReader(io.StringIO(text))
    assert row["paths"] == f"'{ODD_NAME}"
    assert row["routes"] == f"host={int(row['requests']) * int(row['request_bytes'])}"
    (record,) = no_gpu.json("bench", tmp_path, *ONE_READ)["workloads"]
    assert set(row) == {*record, "paths", "targets", "skipped"}


# Lays the page out in a frame, and reports what the browser made of it.
OBSERVER = """<!doctype html><meta charset="utf-8"><pre></pre><script>
function observe(frame) {
  const page = frame.contentDocument, all = (what, root = page) => [...root.querySelectorAll(what)];
  const sections = Object.fromEntries(all("section").map(s => [s.firstElementChild.innerText, s]));
  const box = element => element.getBoundingClientRect();
  const leaves = (a, b) => a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1
                           || a.bottom > b.bottom + 1;
  document.querySelector("pre").textContent = JSON.stringify({
    sections: Object.keys(sections),
    first: page.querySelector("li").innerText,
    foreign: all("script, img, link, iframe, [src], [href]").length,
    bars: all("rect", sections["Throughput"]).map(bar => box(bar).width),
    speeds: all("tr", sections["All figures"]).slice(1).map(row => row.cells[3].innerText),
    points: all("polyline", sections["Throughput by threads"]).map(line => line.points.length),
    clipped: all("svg > *").filter(e => leaves(box(e), box(e.parentNode))).map(e => e.outerHTML),
    scrolls: page.documentElement.scrollWidth > frame.contentWindow.innerWidth,
  });
}
</script><iframe width="WIDTH" height="800" onload="observe(this)" srcdoc="PAGE"></iframe>"""


def in_browser(page, folder):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("there is no chromium: `scripts/setup lint` installs it")
    observer = folder / "observer.html"
    observer.write_text(OBSERVER.replace("WIDTH", "1100").replace("PAGE", html.escape(page)))
    # The sandbox refuses root, which is who runs in a container.
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += [f"--user-data-dir={folder / 'profile'}", "--dump-dom", observer.as_uri()]
    dom = subprocess.run([browser, *flags], capture_output=True, text=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))


def test_the_page_draws_its_figures_in_a_browser(no_gpu, tmp_path):
    (tmp_path / ODD_NAME).mkdir()
    flags = ("--io", "randread", "--state", "warm", "--request", "4k,64k", "--threads", "1,2,4")
    page = no_gpu.headrace("bench", ODD_NAME, *QUICK, *flags, "--html", cwd=tmp_path).stdout
    seen = in_browser(page, tmp_path)
    assert {"Throughput by request size", "Latency", "CPU time per GB"} < set(seen["sections"])
    assert f"'{ODD_NAME}'" in seen["first"]
    assert (seen["foreign"], seen["clipped"], seen["scrolls"]) == (0, [], False)
    assert seen["points"] == [3, 3]
    units = {"kB/s": 1e3, "MB/s": 1e6, "GB/s": 1e9}
    speeds = [float(number) * units[unit] for number, unit in map(str.split, seen["speeds"])]
    scale = max(seen["bars"]) / max(speeds)
    assert scale > 0
    assert seen["bars"] == pytest.approx([speed * scale for speed in speeds], rel=0.02, abs=0.1)
