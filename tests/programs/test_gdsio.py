import re
import struct

import pytest
from test_command import assert_fails

MIB = 2**20
LABELS = ["GPUD", "CPUONLY", "CPU_GPU", "CPU_ASYNC_GPU", "CPU_CACHED_GPU", "ASYNC", "GPU_BATCH"]
LABELS += ["GPU_BATCH_STREAM"]
LINE = re.compile(
    r"IoType: (?P<io>\w+) XferType: (?P<way>\w+) Threads: (?P<threads>\d+) "
    r"(IoDepth: (?P<depth>\d+) )?DataSetSize: (?P<moved>\d+)/(?P<asked>\d+)\(KiB\) "
    r"IOSize: (?P<size>[\d.-]+)\(KiB\) Throughput: (?P<speed>\d+\.\d{6}) GiB/sec, "
    r"Avg_Latency: \d+\.\d{6} usecs ops: (?P<ops>\d+) total_time (?P<seconds>\d+\.\d{6}) secs"
)
JOB_FILE = """# Two jobs.
[global]
name=trial
xfer_type=$WAY
rw=write
bs=64K
size=1M
do_verify=1

[job1]
num_threads=2
filename=${FOLDER}/one

[job-two]
numa_node=0
filename=two
start_offset=128K
size = 256K
"""


def pattern(start, end):
    records = (b"GDSCHK0\0" + struct.pack("<Q", at + 8) for at in range(0, end + 16, 16))
    return b"".join(records)[start:end]


@pytest.fixture
def gdsio(tmp_path):
    return lambda machine, flags: machine.headrace("gdsio", *flags.split(), cwd=tmp_path)


def results(run):
    assert (run.returncode, run.stderr) == (0, "")
    return [LINE.fullmatch(line) for line in run.stdout.splitlines() if line != "Verifying data "]


def test_the_result_lines_fields_stand_where_scripts_look(no_gpu, gdsio, tmp_path):
    run = gdsio(no_gpu, "-f a -x 1 -I 1 -w3 -s 8MB -i 1MiB")
    fields = run.stdout.split()
    assert [fields[i - 1] for i in (2, 4, 6, 8, 18)] == [
        *("WRITE", "CPUONLY", "3", "8192/8192(KiB)", "8")
    ]
    (line,) = results(run)
    assert float(fields[11]) == pytest.approx(8 / 1024 / float(line["seconds"]), rel=0.01)
    assert (tmp_path / "a").read_bytes() == b"A" * 8 * MIB


def check_way(run, way, path, suffix=""):
    write, read = results(run)
    assert (write["io"], read["io"], read["way"]) == ("WRITE", "READ", LABELS[way] + suffix)
    assert (read["threads"], read["depth"]) == (("1", "3") if way >= 6 else ("3", None))
    assert (read["moved"], read["ops"]) == ("1024", "16")
    assert path.read_bytes() == pattern(0, MIB)


@pytest.mark.parametrize(("way", "more"), [(2, ""), (2, "-m 1 -p"), (3, ""), (4, "")])
def test_ways_through_the_host(machine, target, gdsio, tmp_path, way, more):
    run = gdsio(machine, f"-f a -d 0 -w 3 -x {way} -I 1 -s 1M -i 64K -V {more}")
    if target == "host":
        assert_fails(run, 255, "cannot use a GPU")
        assert list(tmp_path.iterdir()) == []
    else:
        check_way(run, way, tmp_path / "a")


@pytest.mark.parametrize("way", [0, 5, 6, 7])
def test_ways_through_cufile_need_proof_or_change_their_label(fake_gds, gdsio, tmp_path, way):
    flags = f"-f a -d 1 -w 3 -x {way} -I 1 -s 1M -i 64K -V"
    check_way(gdsio(fake_gds, flags), way, tmp_path / "a")
    compat = fake_gds.having(HEADRACE_FAKE_CUFILE="compat")
    assert_fails(gdsio(compat, flags), 255, "falls back to compat mode", "HEADRACE_ROUTE")
    forced = compat.having(HEADRACE_ROUTE="cufile-compat")
    check_way(gdsio(forced, f"{flags} -m 2"), way, tmp_path / "a", "_COMPAT")
    short = forced.having(HEADRACE_FAKE_CUFILE="short")
    assert_fails(gdsio(short, flags), 255, "moved 32768 of 65536 bytes")


def test_gds_is_not_claimed_for_what_the_proof_leaves_out(fake_gds, gdsio):
    assert_fails(gdsio(fake_gds, "-f a -d 0 -I 1 -m 3"), 255, "host memory")
    batches = fake_gds.having(HEADRACE_FAKE_CUFILE="compat-batches")
    assert_fails(gdsio(batches, "-f a -d 0 -I 1 -x 6"), 255, "batches go through host memory")


@pytest.mark.parametrize(
    ("flags", "depth"), [("-B 4", "4"), ("-B4", "4"), ("-RB 4", "4"), ("-B", "1"), ("-B -R", "1")]
)
def test_the_number_of_a_batch_is_optional(fake_gds, gdsio, flags, depth):
    (line,) = results(gdsio(fake_gds, f"-f a -d 0 -x 6 -I 1 -s 64K -i 4K {flags}"))
    assert line["depth"] == depth


def test_a_mix_reads_and_writes(fake_gds, gdsio, tmp_path):
    (tmp_path / "a").write_bytes(bytes(MIB))
    results(gdsio(fake_gds, "-f a -d 0 -x 6 -B 8 -M 75 -s 1M -i 4K -F"))
    assert (tmp_path / "a").read_bytes().count(0) / MIB == pytest.approx(0.75, abs=0.1)


def test_a_wrong_byte_is_located(no_gpu, gdsio, tmp_path):
    content = bytearray(pattern(0, MIB))
    content[700_001] ^= 1
    (tmp_path / "a").write_bytes(content)
    assert_fails(gdsio(no_gpu, "-f a -x 1 -V"), 255, "at offset 700001")


def test_a_verifying_read_passes_over_no_data(no_gpu, gdsio, tmp_path):
    (tmp_path / "a").write_bytes(pattern(0, 2**16) + b"X" + pattern(2**16 + 1, 2**17))
    assert_fails(gdsio(no_gpu, "-f a -x 1 -i 4K -V"), 255, "at offset 65536")
    assert_fails(gdsio(no_gpu, "-f a -x 1 -i 4K -V -w 2"), 255, "needs a size (-s)")
    (tmp_path / "job").write_text(
        "[global]\nxfer_type=1\ndo_verify=1\n[a]\nfilename=a\nnum_threads=2"
    )
    assert_fails(gdsio(no_gpu, "job"), 255, "needs a size (-s)")
    (tmp_path / "a").write_bytes(pattern(0, 2**16))
    assert_fails(gdsio(no_gpu, "-f a -x 1 -i 4K -V -s 128K"), 255, "the file ends at 65536")


@pytest.mark.parametrize("more", ["", "-s 32K", "-s 32K -I 1"])
def test_a_tail_that_no_request_would_verify_is_refused(no_gpu, gdsio, tmp_path, more):
    (tmp_path / "a").write_bytes(pattern(0, 2**15 - 1) + b"X")
    assert_fails(gdsio(no_gpu, f"-f a -x 1 -V -i 12K {more}"), 255, "last 8192 of 32768 bytes")


def test_a_write_with_no_size_reads_back_only_its_request(no_gpu, gdsio, tmp_path):
    (tmp_path / "a").write_bytes(bytes(MIB))
    write, read = results(gdsio(no_gpu, "-f a -x 1 -I 1 -i 4K -V"))
    assert write["moved"] == read["moved"] == "4"


def test_a_write_keeps_to_its_range_and_a_read_to_the_file(no_gpu, gdsio, tmp_path):
    (tmp_path / "a").write_bytes(bytes(MIB))
    write, _ = results(gdsio(no_gpu, "-f a -x 1 -I 3 -o 256K -s 512K -i 4K -w 2 -V -k 7"))
    assert (write["io"], write["moved"], write["asked"]) == ("RANDWRITE", "256", "512")
    expected = bytes(2**18) + pattern(2**18, 2**19) + bytes(2**19)
    assert (tmp_path / "a").read_bytes() == expected
    (read,) = results(gdsio(no_gpu, "-f a -x 1 -s 1T -i 32K:128K:32K"))
    assert (read["moved"], read["asked"], read["size"]) == ("1024", "1024", "32-128-32")


def test_unaligned_random_writes_verify(fake, gdsio):
    _, read = results(gdsio(fake, "-f a -d 0 -x 4 -I 3 -U -i 1000 -s 100000 -w 2 -V"))
    assert (read["io"], read["ops"]) == ("RANDREAD", "100")


def test_folders_get_a_file_for_each_thread(no_gpu, gdsio, tmp_path):
    (tmp_path / "b").mkdir()
    lines = gdsio(no_gpu, "-D . -w 2 -D b -w 1 -x 1 -I 1 -s 64K -i 16K -FJ").stdout.splitlines()
    assert LINE.fullmatch(lines[0]).group("threads", "moved") == ("3", "192")
    assert lines[2].startswith("- Job ID: 0 Threads: 2 DataSetSize :128 (KiB) Throughput: ")
    content = b"".join((tmp_path / n).read_bytes() for n in ("gdsio.0", "gdsio.1", "b/gdsio.0"))
    assert len({content[at : at + 16384] for at in range(0, len(content), 16384)}) == 12


def test_the_node_that_sysfs_gives_for_none_is_taken(no_gpu, gdsio):
    (line,) = results(gdsio(no_gpu, "-f a -n -1 -x 1 -I 1"))
    assert line["moved"] == "1024"


def test_help_may_follow_other_flags_and_runs_nothing(no_gpu, gdsio, tmp_path):
    run = gdsio(no_gpu, "-f a -x 1 -I 1 -h")
    assert (run.returncode, list(tmp_path.iterdir())) == (0, [])
    assert "Usage: headrace gdsio" in run.stdout


def test_a_timed_run_loops_for_all_of_its_time(no_gpu, gdsio, data):
    (line,) = results(gdsio(no_gpu, f"-f {data.name} -x 1 -s 8K -i 4K -T 1"))
    assert float(line["seconds"]) >= 1
    assert int(line["moved"]) == 4 * int(line["ops"]) > int(line["asked"])


@pytest.mark.parametrize(
    "text",
    [
        JOB_FILE,
        "\ufeff" + JOB_FILE.replace("\n", "\r\n"),
        JOB_FILE.replace("\n", "\r").rstrip(),
        JOB_FILE.replace("=two", ' = "two"  # Quoted.').replace("bs=64K", "\n\tBS=64k # Small."),
    ],
    ids=["clean", "windows", "mac", "loose"],
)
def test_a_job_file_reads_however_it_was_saved(no_gpu, gdsio, tmp_path, text):
    (tmp_path / "job").write_bytes(text.encode())
    _, read = results(gdsio(no_gpu.having(WAY="1", FOLDER=str(tmp_path)), "job"))
    assert read.group("threads", "moved", "size") == ("3", "1280", "64")
    assert (tmp_path / "one").read_bytes() == pattern(0, MIB)
    assert (tmp_path / "two").read_bytes() == bytes(2**17) + pattern(2**17, 3 * 2**17)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("rw=", "wr=", "line 5 of 'job': the key 'wr' is unknown"),
        ("$WAY", "$UNSET_WAY", "line 4 of 'job': the variable 'UNSET_WAY' is not set"),
        ("num_threads=2", "num_threads=two", "line 11 of 'job': 'two' is not a number"),
        ("name=trial", "bs=4K", "line 6 of 'job': the key 'bs' is set twice"),
        ("filename=two", "", "line 14 of 'job': this job has no filename"),
        ("filename=two", "rdma_url=sockfs://a:1", "the RDMA target 'sockfs://a:1'"),
        ("[global]", "", "line 3 of 'job': it comes before any section"),
        ("Two", "T\0w\0o\0", "UTF-16"),
    ],
)
def test_a_bad_job_file_names_its_line(no_gpu, gdsio, tmp_path, old, new, words):
    (tmp_path / "job").write_bytes(JOB_FILE.replace(old, new).replace("\n", "\r\n").encode())
    assert_fails(gdsio(no_gpu.having(WAY="1", FOLDER="."), "job"), 255, words)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("-f gone -x 1", 1, "No such file"),
        ("-f a -x 1 -s 8Q", 1, "'8Q' is not a size"),
        ("-f a -x 1 -I 1 -s 1M -w 4", 255, "one request by each thread"),
        ("-f a -x 1 -I 1 -w 4", 255, "needs a size (-s)"),
        ("-f a -x 1 -I 1 -i 1000", 255, "multiples of 4K"),
        ("-f a -x 1 -I 1 -n 999", 255, "no such node"),
        ("-P sockfs://a:1 -d 0", 255, "the RDMA target 'sockfs://a:1' is not supported"),
        ("-f a -D b -x 1", 255, "cannot be mixed"),
        ("-f a -w 2 -f b -x 1", 255, "Give it once for each"),
        ("-f a -x 8", 255, "-x: '8' is not a number from 0 to 7"),
        ("-f a -x 2", 255, "names no GPU"),
        ("-f a -z", 255, "'-z'"),
        ("-f a -x", 255, "its value is missing"),
        ("/dev/zero", 255, "larger than 1 MiB"),
    ],
)
def test_errors_have_gdsios_statuses(no_gpu, gdsio, tmp_path, flags, status, words):
    assert_fails(gdsio(no_gpu, flags), status, words)
    assert list(tmp_path.iterdir()) == []


def test_a_job_writes_and_verifies_a_file_for_each_thread(fake, gdsio, tmp_path):
    settings = "[global]\nxfer_type=2\nrw=write\nbs=1M\nsize=8M\ndo_verify=1\n"
    job = "[job1]\ngpu_dev_id=0\nnum_threads=2\ndirectory=$DATA\n"
    (tmp_path / "job").write_text(settings + job)
    write, read = results(gdsio(fake.having(DATA=str(tmp_path)), "job"))
    assert write["moved"] == read["moved"] == "16384"
