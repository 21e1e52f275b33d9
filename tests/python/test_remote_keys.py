"""AWS keys that expire: from a `credential_process`, and from the real botocore."""

import json
import pickle
import re
from datetime import datetime, timedelta, timezone

import pytest
from fetching import DATA, SECRET, read
from processes import run_python, wait_until
from web import Reply, s3_error

import headrace as hr

pytest.importorskip("botocore")

URL = "s3://bucket/key"


def key(name, seconds=3600):
    expiry = datetime.now(timezone(timedelta(hours=-7))) + timedelta(seconds=seconds)
    secrets = dict.fromkeys(("SecretAccessKey", "SessionToken", "Token"), SECRET)
    return json.dumps(
        {"Version": 1, "AccessKeyId": name, "Expiration": expiry.isoformat()} | secrets
    )


def signer(request):
    match = re.search("Credential=([^/]*)", request.headers["Authorization"] or "")
    return match and match[1]


@pytest.fixture
def bucket(web):
    web.put("bucket/key", DATA)
    return web


@pytest.fixture
def process(bucket, settings, tmp_path):
    """The profile's program prints the file `key`, and counts its runs in `runs`."""
    (tmp_path / "script").write_text("cd $HOME; echo >> runs; cat key >&2; cat key")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh '{tmp_path}/script'\n")
    settings(AWS_CONFIG_FILE=tmp_path / "config")
    return tmp_path / "key"


def test_a_process_runs_once_for_all_files_and_its_secret_is_not_pickled(bucket, process, capfd):
    process.write_text(key("first"))
    stored = pickle.dumps(hr.File(URL))
    assert read(pickle.loads(stored))[0] == DATA
    assert {signer(request) for request in bucket.requests} == {"first"}
    assert bucket.requests[-1].headers["x-amz-security-token"] == SECRET
    assert process.with_name("runs").read_text() == "\n"
    assert SECRET not in f"{stored}{capfd.readouterr()}"


def test_a_key_is_refreshed_by_its_expiry_with_the_variables_of_the_opening(
    bucket, process, settings
):
    process.write_text(key("first", seconds=2))
    file = hr.File(URL)
    process.write_text(key("second"))
    settings(HOME="/nowhere")
    wait_until(lambda: file.read(bytearray(1), 100_000) and signer(bucket.requests[-1]) == "second")


def test_a_key_that_expires_in_the_middle_of_a_read_is_replaced(bucket, process, device):
    process.write_text(key("first"))
    file = hr.File(URL)
    process.write_text(key("second"))

    def expire(request, reply):
        if signer(request) == "first" and len(bucket.requests) > 2:
            return s3_error(400, "ExpiredToken")
        reply.cut_at = 300_000
        return reply

    bucket.meddle = expire
    assert read(file, device)[0] == DATA
    assert [signer(request) for request in bucket.requests[:4]] == ["first"] * 3 + ["second"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"echo {SECRET}; exit 3", "exited with the status 3"),
        (f"echo {SECRET}", "printed no JSON"),
        ("yes", "printed without end"),
        (f"echo '{key('id').replace('-07:00', SECRET)}'", "Expiration that is no time"),
        (f"printf %s '{key('a' + chr(10) + 'b')}'", "control character"),
    ],
    ids=["status", "text", "endless", "expiry", "newline"],
)
def test_a_failing_process_is_named_when_a_key_is_needed(bucket, process, script, cause):
    process.with_name("script").write_text(script)
    assert read(URL)[0] == DATA
    bucket.meddle = lambda *_: s3_error(403, "AccessDenied")
    with pytest.raises(PermissionError, match=cause) as caught:
        read(URL)
    assert SECRET not in str(caught.value)


def test_a_containers_role_is_found_and_refreshed_also_in_a_fork(bucket, other_web, settings):
    settings(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{other_web.origin}/role")
    other_web.meddle = lambda *_: Reply(200, {}, key(f"k{len(other_web.requests)}").encode())
    bucket.meddle = lambda *_: len(bucket.requests) == 2 and s3_error(400, "ExpiredToken")
    code = """
        import os
        file = hr.File(sys.argv[1])
        file.read(bytearray(1), 100_000)
        if os.fork() == 0:
            file.read(bytearray(1), 100_000)
            os._exit(0)
        print(os.wait()[1], "botocore" in sys.modules)
    """
    assert run_python(code, URL, flags=["-Wignore"]) == ["0 False"]
    assert [signer(request) for request in bucket.requests] == ["k1", "k1", "k2", "k3"]


def test_a_role_is_assumed_and_comes_before_the_profiles_own_key(
    bucket, other_web, settings, folder
):
    (folder / "config").write_text(
        "[default]\nrole_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = default\n"
        "aws_access_key_id = own\naws_secret_access_key = secret\nregion = us-east-1\n"
    )
    settings(AWS_CONFIG_FILE=folder / "config", AWS_ENDPOINT_URL_STS=other_web.origin)
    fields = "".join(f"<{name}>{it}</{name}>" for name, it in json.loads(key("role")).items())
    body = f"<R><AssumeRoleResult><Credentials>{fields}</Credentials></AssumeRoleResult></R>"
    other_web.meddle = lambda *_: Reply(200, {}, body.encode())
    assert read(URL)[0] == DATA
    assert [signer(request) for request in other_web.requests] == ["own"]
    assert {signer(request) for request in bucket.requests} == {"role"}


def test_a_missing_sign_in_is_named(bucket, settings, tmp_path):
    (tmp_path / "config").write_text(
        f"[default]\nsso_start_url = {bucket.origin}\nsso_region = us-east-1\n"
        "sso_account_id = 123456789012\nsso_role_name = reader\n"
    )
    settings(AWS_CONFIG_FILE=tmp_path / "config")
    bucket.meddle = lambda *_: s3_error(403, "AccessDenied")
    with pytest.raises(PermissionError, match="botocore raised SSOTokenLoadError"):
        read(URL)


def test_where_nothing_names_a_role_botocore_is_asked_only_after_a_denial(bucket, tmp_path):
    """Only botocore knows this file, which stands in for the instance metadata service."""
    (tmp_path / ".boto").write_text(
        "[Credentials]\naws_access_key_id = found\naws_secret_access_key = secret\n"
    )
    assert read(URL)[0] == DATA
    assert {signer(request) for request in bucket.requests} == {None}
    bucket.requests.clear()
    bucket.meddle = lambda request, _: not signer(request) and s3_error(403, "AccessDenied")
    assert read(URL)[0] == DATA
    assert [signer(request) for request in bucket.requests] == [None, "found", "found"]


def test_neither_ctrl_c_nor_the_exit_waits_for_a_process(bucket, process):
    process.with_name("script").write_text("kill -INT $PPID; while kill -0 $PPID; do sleep 1; done")
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            hr.File(sys.argv[1])
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(code, URL) == ["interrupted"]
