"""The container's and the cloud machine's files, by each format's own tools. None is started."""

import fcntl
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import BUILD, ROOT

DEPLOY = ROOT / "deploy"
AWKWARD = """a b'c"d$(touch hit)`touch hit`\\: #é"""


def tool(path):
    if not path or not Path(path).exists():
        pytest.skip(f"{path or 'a linter'} is missing: run scripts/setup lint, with micromamba")
    return path


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def bicep(*arguments):
    prefix = BUILD / "bicep"
    # conda-forge pairs it with a later .NET than it was built for.
    variables = {"DOTNET_ROOT": str(prefix / "lib/dotnet"), "DOTNET_ROLL_FORWARD": "Major"}
    environment = os.environ | variables | {"CONDA_PREFIX": str(prefix)}
    result = run(
        tool(prefix / "bin/bicep"), *arguments, "--no-restore", "--stdout", env=environment
    )
    assert (result.returncode, result.stderr) == (0, "")  # The linter's warnings go there.
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def template():
    return bicep("build", DEPLOY / "azure/main.bicep")


@pytest.fixture(scope="module")
def first_boots(tmp_path_factory):
    """What Bicep itself makes of cloud-init.yaml, for a plain machine and for an awkward one."""
    folder = shutil.copytree(DEPLOY / "azure", tmp_path_factory.mktemp("deploy") / "azure")
    awkward = "'" + AWKWARD.replace("\\", "\\\\").replace("'", "\\'") + "'"
    (folder / "texts.bicep").write_text("param texts array\noutput same array = texts\n")
    (folder / "texts.bicepparam").write_text(f"""
        using 'texts.bicep'
        import {{ cloudConfig }} from 'first-boot.bicep'
        param texts = [
          cloudConfig('/srv/headrace.git', 'HEAD', 'learner', false)
          cloudConfig({awkward}, {awkward}, {awkward}, true)
        ]
    """)
    parameters = json.loads(bicep("build-params", folder / "texts.bicepparam")["parametersJson"])
    texts = [text.split("\n", 1) for text in parameters["parameters"]["texts"]["value"]]
    assert {first_line for first_line, _ in texts} == {"#cloud-config"}
    yaml = pytest.importorskip("yaml")
    return [yaml.safe_load(rest) for _, rest in texts]


def properties(template, kind):
    resources = template["resources"]
    resources = resources.values() if isinstance(resources, dict) else resources
    [found] = [resource for resource in resources if resource["type"].endswith("/" + kind)]
    return found["properties"]


def test_only_ssh_is_open_and_only_to_the_users_address(template):
    rules = properties(template, "networkSecurityGroups")["securityRules"]
    allow, deny = sorted((rule["properties"] for rule in rules), key=lambda rule: rule["priority"])
    assert (allow["access"], allow["destinationPortRange"]) == ("Allow", "22")
    assert allow["sourceAddressPrefix"] == "[format('{0}/32', parameters('sshAddress'))]"
    assert "defaultValue" not in template["parameters"]["sshAddress"]
    assert set(deny.values()) == {4096, "Inbound", "Deny", "*"}
    card = properties(template, "networkInterfaces")
    assert "networkSecurityGroups" in card["networkSecurityGroup"]["id"]


def test_the_machine_takes_no_password_and_is_shut_down_daily(template):
    profile = properties(template, "virtualMachines")["osProfile"]
    assert profile["linuxConfiguration"]["disablePasswordAuthentication"] is True
    assert "adminPassword" not in profile
    schedule = properties(template, "schedules")
    assert (schedule["status"], schedule["taskType"]) == ("Enabled", "ComputeVmShutdownTask")
    assert "virtualMachines" in schedule["targetResourceId"]


def test_the_page_lists_every_parameter_and_gives_the_required_ones(template):
    page = (ROOT / "docs/reference/azure.md").read_text()
    parameters = template["parameters"]
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == set(parameters)
    command = re.search(r"az deployment group create(.*\\\n)*.*", page)[0]
    required = {name for name in parameters if "defaultValue" not in parameters[name]}
    assert required <= set(re.findall(r"(\w+)=", command)) <= set(parameters)


def test_cloud_inits_schema_accepts_the_first_boot(first_boots):
    schema = json.loads(tool(BUILD / "cloud-init/schema-cloud-config-v1.json").read_text())
    validator = pytest.importorskip("jsonschema").Draft4Validator(schema)
    known = {key for part in schema["$defs"].values() for key in part.get("properties", ())}
    for config in first_boots:
        validator.validate(config)
        assert set(config) <= known  # The schema itself lets a misspelt key pass.
    assert not validator.is_valid(first_boots[0] | {"power_state": {"mode": "restart"}})


def boot(config, folder):
    """Runs `runcmd` as cloud-init does, with `folder` for the root."""
    lines = [line if isinstance(line, str) else shlex.join(line) for line in config["runcmd"]]
    script = re.sub(r" /(usr/local/src|run)/", " $ROOT/", "\n".join(lines))
    return run("sh", "-c", script, cwd=folder, env=os.environ | {"ROOT": str(folder)})


def test_the_first_boot_hands_the_users_text_to_setup_as_text(first_boots, tmp_path):
    config = first_boots[1]
    export = shlex.join(config["runcmd"][0])
    shown = run(
        "sh", "-c", f"{export}; printenv HEADRACE_REPOSITORY HEADRACE_REVISION", cwd=tmp_path
    )
    assert shown.stdout.splitlines() == [AWKWARD, AWKWARD]

    origin = tmp_path / "origin"
    (origin / "deploy").mkdir(parents=True)
    (origin / "deploy/setup").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (origin / "deploy/setup").chmod(0o755)
    commit = "git init && git add . && git -c user.name=t -c user.email=t@invalid commit -m t"
    run("sh", "-c", commit, cwd=origin, check=True)
    source = ["export", f"HEADRACE_REPOSITORY={origin}", "HEADRACE_REVISION=HEAD"]
    result = boot({"runcmd": [config["runcmd"][0], source, *config["runcmd"][1:]]}, tmp_path)
    steps = ["driver", "toolkit", "headrace", "jupyter", "desktop"]
    assert result.stdout.splitlines() == ["--user", AWKWARD, *steps], result.stderr
    assert (tmp_path / Path(config["power_state"]["condition"][-1]).name).exists()
    assert not list(tmp_path.rglob("hit"))


def test_a_first_boot_that_fails_says_so_and_does_not_reboot(first_boots, tmp_path):
    assert "HEADRACE_STEPS=driver toolkit headrace jupyter" in first_boots[0]["runcmd"][0]
    result = boot(first_boots[0], tmp_path)
    assert result.returncode != 0
    assert "/srv/headrace.git" in result.stderr
    assert not (tmp_path / "headrace-is-set-up").exists()


def test_hadolint_accepts_the_dockerfile():
    result = run(tool(BUILD / "venv/bin/hadolint"), DEPLOY / "Dockerfile")
    assert (result.returncode, result.stdout) == (0, "")


def test_systemd_accepts_the_unit(tmp_path):
    unit = shutil.copy(DEPLOY / "headrace-jupyter@.service", tmp_path / "jupyter@learner.service")
    result = run(tool(shutil.which("systemd-analyze")), "verify", "--man=no", unit)
    assert result.returncode == 0, result.stderr
    assert "jupyter" not in result.stderr  # An unknown key is only a warning.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no step was named"),
        (["drivers"], "there is no step 'drivers'"),
        (["--user"], "--user needs a name"),
        (["jupyter"], "the step jupyter needs --user"),
        (["--user", "no such user", "jupyter"], "there is no user 'no such user'"),
    ],
)
def test_setup_refuses_wrong_usage_and_names_the_cause(arguments, message):
    result = run(DEPLOY / "setup", *arguments)
    assert result.returncode != 0
    assert result.stderr.splitlines()[0] == f"deploy/setup: {message}"


@pytest.fixture
def empty_apt(tmp_path):
    """The environment of an apt that has no sources, and all its files in `tmp_path`."""
    if not shutil.which("apt-get"):
        pytest.skip("this is not Debian or Ubuntu")
    for folder in ("etc/apt/apt.conf.d", "var/cache/apt/archives", "var/lib/apt/lists"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "status").touch()
    (tmp_path / "apt.conf").write_text(
        f'Dir "{tmp_path}/"; Dir::State::status "{tmp_path}/status";\n'
    )
    return os.environ | {"APT_CONFIG": str(tmp_path / "apt.conf")}


@pytest.mark.parametrize("name", ["var/lib/apt/lists/lock", "lock-frontend"])
def test_an_installation_waits_for_another_apt(empty_apt, tmp_path, name):
    with (tmp_path / name).open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        script = ROOT / "scripts/apt-install"
        with subprocess.Popen(script, env=empty_apt, stderr=subprocess.PIPE, text=True) as process:
            assert any("Waiting" in line for line in process.stderr)
            lock.close()
            assert process.wait(60) == 0


def test_an_installation_that_fails_otherwise_is_not_repeated(empty_apt):
    result = run(ROOT / "scripts/apt-install", "no-such-package", env=empty_apt)
    assert (result.returncode, result.stderr.count("no-such-package")) == (1, 1)
