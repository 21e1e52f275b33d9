"""`headrace run`, as a user's shell starts it."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from conftest import BUILD, Machine

# It prints whether a library that is imported later is patched, and a word from its caller.
PROBE = """
import sys, safetensors
print(sys.argv[1], type(safetensors.safe_open) is not type, flush=True)
"""
TALLY = "from headrace._patch.tally import not_sped_up, sped_up\n"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """The tests' own Python leads PATH, as in an activated environment."""
    monkeypatch.chdir(tmp_path)
    Path("probe.py").write_text(PROBE)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return Machine(PATH=path, PYTHONPATH=str(BUILD / "python"), CUDA_VISIBLE_DEVICES="")


def script(text, name="app.py"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))
    path.chmod(0o755)
    return name


def output(machine, *arguments, **options):
    result = machine.headrace("run", *arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def on_a_terminal(machine, *arguments):
    """The exit status, and the lines of standard output and standard error."""
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        command = [BUILD / "bin/headrace", "run", *arguments]
        process = subprocess.Popen(command, env=machine.environment, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # A terminal ends with an error.
            while part := terminal.read(4096):
                shown += part
    return process.wait(), shown.decode().splitlines()


def new_environment(folder, *import_paths):
    """It has the command, as the wheel installs it, and finds only these packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    shutil.copy(BUILD / "bin/headrace", folder / "bin")
    shutil.copytree(BUILD / "share", folder / "share")
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "paths.pth").write_text("\n".join(map(str, import_paths)))
    return folder


def test_scripts_modules_folders_and_programs_are_patched(shell):
    script(PROBE, "package/__main__.py")
    script("#!/usr/bin/python-of-another-machine" + PROBE, "tool")
    script('#!/bin/sh\nexec python3 probe.py "$@"', "launch.sh")
    Path("python").mkdir()  # It only shares a program's name.
    for words in (
        *(["probe.py"], ["-m", "probe"], ["-mprobe"], ["package"], ["tool"], ["./tool"]),
        *(["python", "-u", "probe.py"], [sys.executable, "probe.py"], ["launch.sh"]),
    ):
        assert output(shell, *words, "word") == "word True\n", words
    assert shell.run(sys.executable, "probe.py", "word").stdout == "word False\n"


def test_the_program_sees_what_it_would_under_python(shell):
    app = script("""
        import json, os, signal, sys
        ignored = [line for line in open("/proc/self/status") if line.startswith("Sig")][2:]
        files, module = os.listdir("/proc/self/fd"), sys.modules.get("sitecustomize")
        print(json.dumps([sys.argv, sys.path, __name__, input(), ignored, files, str(module)]))
    """)
    arguments = [app, "--help", "--json", "", "two words", "-m", "--", os.fsdecode(b"\xff")]
    expected = shell.run(Path(sys.executable), *arguments, input="typed").stdout
    assert output(shell, *arguments, input="typed") == expected
    assert json.loads(expected)[0] == arguments


def test_a_program_that_loads_nothing_imports_no_library(shell):
    app = script("import sys; print(*sys.modules); print(open('/proc/self/maps').read())")
    modules, maps = output(shell, app).split("\n", 1)
    assert "headrace._patch" in modules.split()
    assert not {"headrace", "headrace._core", "numpy", "torch"} & set(modules.split())
    assert "libcuda" not in maps


def test_the_program_may_import_headrace_and_patch_for_itself(shell):
    app = script("import headrace as hr\nwith hr.patch():\n    pass" + PROBE)
    assert output(shell, app, "still") == "still True\n"


def test_the_exit_status_and_the_traceback_are_the_programs(shell):
    assert shell.headrace("run", script("raise SystemExit(37)")).returncode == 37
    app = script("import safetensors; 1 / 0")
    ours, theirs = shell.headrace("run", app), shell.run(sys.executable, app)
    assert (ours.returncode, ours.stderr) == (1, theirs.stderr)


@pytest.mark.parametrize(
    ("sent", "status"),
    [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, -signal.SIGINT), (signal.SIGUSR1, 5)],
)
def test_signals_reach_the_program(shell, sent, status):
    app = script("""
        import signal, sys, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
        print("ready", flush=True)
        time.sleep(60)
    """)
    command = [BUILD / "bin/headrace", "run", app]
    with subprocess.Popen(command, env=shell.environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(sent)
        assert process.wait() == status


def test_children_are_patched_unless_they_ignore_the_environment(shell):
    app = script("""
        import multiprocessing, runpy, subprocess, sys

        def probe(word):
            sys.argv[1:] = [word]
            runpy.run_path("probe.py")

        if __name__ == "__main__":
            subprocess.run([sys.executable, "probe.py", "subprocess"])
            subprocess.run([sys.executable, "-I", "probe.py", "isolated"])
            for method in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=probe, args=[method])
                child.start()
                child.join()
    """)
    lines = output(shell, app).splitlines()
    assert lines == [
        "subprocess True",
        "isolated False",
        "fork True",
        "spawn True",
        "forkserver True",
    ]


def test_the_users_sitecustomize_still_runs_once(shell, tmp_path):
    script("print('customised'); WHOSE = 'mine'", "own/sitecustomize.py")
    shell = shell.having(PYTHONPATH=f"{tmp_path / 'own'}:{BUILD / 'python'}")
    app = script("import sitecustomize; print(sitecustomize.WHOSE)" + PROBE)
    assert output(shell, app, "and") == "customised\nmine\nand True\n"
    nested = output(shell, BUILD / "bin/headrace", "run", app, "and")
    assert nested == "customised\nmine\nand True\n"

    script("import no_such_module", "own/sitecustomize.py")
    ours, theirs = shell.headrace("run", "probe.py", "and"), shell.run(sys.executable, "-c", "")
    assert "no_such_module" in theirs.stderr
    assert (ours.stdout, ours.stderr) == ("and True\n", theirs.stderr)


def test_it_uses_its_own_environment_without_activation(shell, tmp_path):
    folder = new_environment(tmp_path / "own env", BUILD / "python")
    Path("link").symlink_to(folder / "bin/headrace")  # As pipx and uv make them.
    app = script("import sys; print(sys.prefix, 'headrace._patch' in sys.modules)")
    script(f'#!/bin/sh\nexec "{folder}/bin/python" app.py', folder / "bin/torchrun")
    for program in (app, "torchrun"):
        result = shell.having(PYTHONPATH="").run(tmp_path / "link", "run", program)
        assert (result.stdout, result.stderr) == (f"{folder} True\n", "")


def test_a_python_without_headrace_runs_the_program_and_says_so(shell, tmp_path):
    python = new_environment(tmp_path / "bare") / "bin/python"
    shell, app = shell.having(PYTHONPATH=""), script("print('ran')")
    assert output(shell, python, app) == "ran\n"
    said = f"headrace: not sped up, since {python} lacks Headrace"
    assert on_a_terminal(shell, python, app) == (0, [said, "ran"])


def test_wrong_usage_is_explained(shell):
    for arguments, status, words in (
        ([], 2, "name a script"),
        (["-m"], 2, "a module after -m"),
        (["-u", "probe.py"], 2, "headrace run python -u"),
        (["no-such-program"], 1, "'no-such-program': there is no such script or program"),
        (["missing.py"], 2, "missing.py': [Errno 2]"),
    ):
        result = shell.headrace("run", *arguments)
        assert (result.returncode, result.stdout) == (status, "")
        assert words in result.stderr
    assert output(shell, "--help").startswith("Usage: headrace run")


def test_the_closing_line_comes_last_and_only_on_a_terminal(shell):
    app = script("print('done', end='\\n' * 2); raise SystemExit(3)")
    line = "headrace: sped up nothing, since the program made no load that Headrace serves"
    assert on_a_terminal(shell, app) == (3, ["done", "", line])
    assert shell.headrace("run", app).stderr == ""


def test_the_closing_line_adds_up_all_processes(shell):
    script(TALLY + "sped_up('a', 10**9, 0.25); not_sped_up('b', 'it\\nis odd')", "child.py")
    app = script(
        TALLY
        + textwrap.dedent("""
            import os, subprocess, sys
            sped_up("a", 5 * 10**8, 0.5)
            not_sped_up("b", "it is odd")
            subprocess.run([sys.executable, "child.py"])
            if os.fork() == 0:
                sped_up("c", 2 * 10**6, 0.125)
                os._exit(0)
            os.wait()
            for number in range(5):
                not_sped_up("d", f"reason {number}")
        """)
    )
    assert on_a_terminal(shell, app)[1] == [
        "headrace: sped up a (1.50 GB in 0.75 s), c (2.0 MB in 0.12 s), summed over 3 processes; "
        "not sped up: b (it is odd), d (reason 0), d (reason 1), and 3 more"
    ]


def test_a_file_that_takes_the_tallys_descriptor_is_left_alone(shell):
    app = script(
        TALLY + "import os; os.closerange(3, 100); log = open('log', 'w'); sped_up('a', 1, 1)"
    )
    assert on_a_terminal(shell, app) == (0, [])
    assert Path("log").read_text() == ""


@pytest.mark.parametrize(
    ("launcher", "loads"),
    [
        ("torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1", 2),
        ("accelerate launch --cpu --num_processes 1", 1),
    ],
    ids=["torchrun", "accelerate"],
)
def test_the_loads_of_a_launchers_children_are_sped_up(shell, launcher, loads):
    app = script("""
        import os, torch
        path, saved = f"{os.getpid()}.pt", torch.arange(10**7, dtype=torch.int32)
        torch.save(saved, path)
        assert torch.equal(torch.load(path), saved)
    """)
    status, lines = on_a_terminal(shell, *launcher.split(), app)
    assert status == 0, lines
    assert [line for line in lines if line.startswith("headrace")] == lines[-1:]
    summed = ", summed over 2 processes" * (loads > 1)
    pattern = rf"headrace: sped up torch.load \({40 * loads}.0 MB in [\d.]+ s\){summed}"
    assert re.fullmatch(pattern, lines[-1])
