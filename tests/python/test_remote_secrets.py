"""Credentials reach only their own server and no message, and TLS is checked."""

import os
import ssl
import subprocess
import traceback

import numpy as np
import pytest
from fetching import DATA, SECRET, at_first, read, redirect
from processes import run_python
from web import Reply, Web, s3_error

import headrace as hr
from headrace import kvikio, safetensors
from headrace.safetensors.numpy import save_file


@pytest.fixture
def url(web):
    return web.put("bucket/data", DATA)


def tokens_seen_by(server):
    return [request.headers["Authorization"] for request in server.requests]


def test_the_bearer_token_goes_only_to_the_origins_that_are_listed(web, other_web, url, settings):
    settings(HEADRACE_BEARER_TOKEN=SECRET)
    secure = other_web.origin.replace("http", "https")
    settings(HEADRACE_BEARER_ORIGINS=f"{secure}, {web.origin.upper()}/")
    hr.File(url)
    hr.File(other_web.put("data", b"abc"))
    assert (tokens_seen_by(web), tokens_seen_by(other_web)) == ([f"Bearer {SECRET}"], [None])


def test_a_redirect_takes_the_bearer_token_only_between_listed_origins(
    web, other_web, url, settings
):
    other_web.meddle = lambda *_: redirect(url)
    for origins in (web.origin, f"{web.origin},{other_web.origin}"):
        settings(HEADRACE_BEARER_TOKEN=SECRET, HEADRACE_BEARER_ORIGINS=origins)
        hr.File(f"{other_web.origin}/data")
    assert tokens_seen_by(web) == [None, f"Bearer {SECRET}"]


@pytest.mark.parametrize(
    "origins", [None, ",", "*", "127.0.0.1", "http://*.localhost", "http://localhost/a", SECRET]
)
def test_a_bearer_token_without_clear_origins_is_an_error(web, url, settings, origins):
    settings(HEADRACE_BEARER_TOKEN=SECRET, HEADRACE_BEARER_ORIGINS=origins)
    with pytest.raises(ValueError, match="HEADRACE_BEARER_ORIGINS") as caught:
        hr.File(url)
    assert SECRET not in str(caught.value)
    assert not web.requests


@pytest.fixture(params=["s3", "bearer", "password", "query"])
def secret_url(request, web, url, settings):
    match request.param:
        case "s3":
            settings(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY=SECRET, AWS_SESSION_TOKEN=SECRET)
            return "s3://bucket/data"
        case "bearer":
            settings(HEADRACE_BEARER_TOKEN=SECRET, HEADRACE_BEARER_ORIGINS=web.origin)
            return url
        case "password":
            return url.replace("//", f"//me:{SECRET}@")
    return f"{url}?Signature={SECRET}"


@pytest.mark.parametrize("scheme", ["http:", ""])
def test_no_secret_follows_a_redirect_to_another_host(web, other_web, secret_url, scheme):
    target = scheme + other_web.put("data", DATA).removeprefix("http:")
    web.meddle = lambda *_: redirect(target, 307)
    assert read(secret_url)[0] == DATA
    assert "Authorization" in web.requests[0].headers or SECRET in web.requests[0].target
    for request in other_web.requests:
        assert request.target == "/data"
        assert set(request.headers) == {"Host", "User-Agent", "Accept", "Accept-Encoding", "Range"}


@pytest.mark.parametrize("body", [b"", b"x" * 100_000], ids=["short", "long"])
def test_no_secret_goes_to_a_host_that_poses_as_a_user(web, other_web, secret_url, settings, body):
    # With an empty port it is port 80, so the proxy takes the request in that host's place.
    settings(http_proxy=other_web.origin, no_proxy="127.0.0.1")
    target = f"http://127.0.0.2:/a@{web.origin.removeprefix('http://')}/data"
    web.meddle = lambda *_: Reply(302, {"Location": target}, body)
    with pytest.raises(hr.Error):
        read(secret_url)
    for request in other_web.requests:
        assert not {"Authorization", "x-amz-security-token"} & set(request.headers)


@pytest.mark.parametrize("query", ["", "?X-Amz-Signature=1"])
def test_a_redirect_on_the_same_server_has_one_proof(web, secret_url, query):
    target = web.put("moved", DATA) + query
    web.meddle = lambda request, _: request.name != "moved" and redirect(target)
    assert read(secret_url)[0] == DATA
    first, *later = ("Authorization" in request.headers for request in web.requests)
    assert set(later) == {first and not query}


def test_a_password_with_a_bare_slash_is_refused_and_not_shown(web, url):
    with pytest.raises(ValueError, match="%2F") as caught:
        read(url.replace("//", f"//127.0.0.1:x/{SECRET}@"))
    assert SECRET not in str(caught.value)


def test_no_secret_is_in_a_message_a_report_or_the_log(web, secret_url, settings, monkeypatch):
    def echo(status):
        return lambda request, _: s3_error(status, "No", f"{request.target}{request.headers}")

    file = hr.File(secret_url)
    web.meddle = at_first(1, echo(500))
    shown = [repr(file), file.path, read(file)[1]]
    for meddle, calls in (
        (None, [hr.load, hr.inspect, hr.Writer, lambda url: hr.matmul(url, url)]),
        (None, [lambda url: next(hr.chunks(url, dtype="float32", row_shape=3))]),
        (echo(403), [read, hr.load, lambda _: read(file)]),
        (lambda *_: redirect(f"ftp://me:{SECRET}@127.0.0.1:0/?{SECRET}"), [read]),
    ):
        web.meddle = meddle or (lambda *_: None)
        for call in calls:
            with pytest.raises(hr.Error) as caught:
                call(secret_url)
            shown += [str(caught.value), caught.value.path]
    web.meddle = lambda request, reply: len(reply.body) > 65536 and echo(403)(request, reply)
    code = """
        import contextlib, os
        os.dup2(1, 2)
        with contextlib.suppress(hr.Error):
            hr.File(sys.argv[1]).read(bytearray(1 << 20))
    """
    (line,) = run_python(code, secret_url, HEADRACE_LOG="1")
    assert "403" in line
    assert SECRET not in str([line, *shown])


@pytest.mark.parametrize(
    "call",
    [
        lambda url: hr.File(f" {url}"),
        lambda url: hr.load(os.path.abspath(url)),  # noqa: PTH100
        lambda url: safetensors.safe_open(url, "np"),
        kvikio.CuFile,
    ],
)
def test_a_url_that_is_taken_for_a_path_keeps_its_secret_too(url, call):
    with pytest.raises(hr.Error, match="bucket/data") as caught:
        call(f"{url}?Signature={SECRET}")
    assert SECRET not in f"{caught.value} {caught.value.path}"


@pytest.mark.parametrize("start", ["htps://", "https//", "https:", "https:\\\\", "s3a:/", ""])
def test_a_misspelt_scheme_shows_no_secret_in_any_call(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"{start}me:{SECRET}@127.0.0.1:0/bucket/data.npy?Signature={SECRET}"
    array = np.ones((2, 2), np.float32)
    for call in (
        hr.File,
        hr.load,
        hr.inspect,
        hr.Writer,
        kvikio.CuFile,
        lambda url: hr.File(url, "w"),
        lambda url: hr.File(url, "replace"),
        lambda url: next(hr.iter_tensors(url)),
        lambda url: next(hr.chunks(url, device="cpu")),
        lambda url: hr.matmul(url, url, device="cpu"),
        lambda url: hr.matmul(array, array, out=url, device="cpu"),
        lambda url: kvikio.CuFile(url, "w"),
        lambda url: kvikio.RemoteFile.open(url),
        lambda url: safetensors.safe_open(url, "np"),
        lambda url: save_file({"a": array}, url),
        lambda url: hr.save({"a": array}, url.replace(".npy", "")),
    ):
        with pytest.raises(hr.Error) as caught:
            call(url)
        shown = traceback.format_exception(caught.value, limit=0)
        assert SECRET not in str([shown, caught.value.path])
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """For 127.0.0.1, with its key."""
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    path.write_bytes(subprocess.run(command.split(), capture_output=True, check=True).stdout)
    return path


def test_certificates_are_checked_and_tls_is_never_left(url, settings, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with Web(context) as safe:
        safe_url = safe.put("bucket/data", DATA)
        with pytest.raises(
            hr.StorageError, match=r"certificate could not be verified.*self.signed"
        ):
            read(safe_url)
        settings(AWS_ENDPOINT_URL=safe.origin, AWS_CA_BUNDLE=certificate)
        assert read("s3://bucket/data")[0] == DATA
        with pytest.raises(hr.StorageError, match="certificate"):  # Not on the kept connection.
            read(safe_url)
        settings(SSL_CERT_FILE=certificate)
        assert read(safe_url)[0] == DATA
        settings(SSL_CERT_FILE=os.devnull, REQUESTS_CA_BUNDLE=certificate)  # As the hint says.
        assert read(safe_url)[0] == DATA
        with pytest.raises(hr.StorageError, match=r"certificate.*name"):
            read(safe_url.replace("127.0.0.1", "localhost"))
        safe.meddle = lambda *_: redirect(url)
        with pytest.raises(hr.StorageError, match="from https to http"):
            read(safe_url)
