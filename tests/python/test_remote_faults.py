"""URLs on a server that misbehaves: the right bytes or the cause."""

import errno
import gzip
import io
import signal
import socket
import time

import numpy as np
import pytest
from fetching import DATA, SECRET, at_first, changed, read, redirect, with_headers
from machine import MIB
from processes import run_python, running_python, wait_until
from references import noise
from web import Reply, s3_error

import headrace as hr


@pytest.fixture
def url(web):
    return web.put("bucket/data", DATA)


@pytest.mark.parametrize(
    ("reply", "error", "cause"),
    [
        (s3_error(403, "AccessDenied"), PermissionError, r"denied.*403 \(AccessDenied\)"),
        (Reply(401, {}, b"x" * MIB), PermissionError, "401.*HEADRACE_BEARER_TOKEN.*ORIGINS"),
        (s3_error(400, "ExpiredToken"), PermissionError, "token has expired.*signed anew"),
        (s3_error(404, "NoSuchBucket"), FileNotFoundError, r"404 \(NoSuchBucket\)"),
        (Reply(204, {}), hr.StorageError, "answered 204"),
        (Reply(302, {}), hr.StorageError, "answered 302"),
    ],
)
def test_a_refusal_is_named_and_not_repeated(web, url, reply, error, cause):
    web.meddle = lambda *_: reply
    with pytest.raises(error, match=cause) as caught:
        read(url)
    assert (caught.value.path, len(web.requests)) == (url, 1)


@pytest.mark.parametrize(
    ("meddle", "cause"),
    [
        (lambda *_: s3_error(503, "SlowDown"), r"503 \(SlowDown\)"),
        (lambda *_: s3_error(400, "RequestTimeout"), "RequestTimeout"),
        (lambda *_: Reply(429, {"Retry-After": "9999"}), "429"),
        (lambda *_: Reply(500, {}), "500"),
        (changed(cut_at=0), "cut short"),
        (changed(cut_at=1000), "cut short"),
        (changed(cut_at=1000, stalls=True), "stalled for 0.5 s"),
    ],
)
def test_a_passing_failure_is_retried_but_not_for_ever(web, url, settings, device, meddle, cause):
    settings(HEADRACE_HTTP_TIMEOUT=0.5, HEADRACE_HTTP_ATTEMPTS=3)
    web.meddle = at_first(1, meddle)
    file = hr.File(url)
    web.meddle = at_first(1, meddle)
    content, notes = read(file, device)
    assert content == DATA
    assert "a request was repeated" in notes
    web.meddle = meddle
    web.requests.clear()
    with pytest.raises(hr.StorageError, match=f"{cause}.*attempts"):
        read(file, device)
    assert 2 <= len(web.requests) <= 3


def test_retry_after_is_heeded(web, url):
    web.meddle = at_first(1, lambda *_: Reply(503, {"Retry-After": "1"}))
    start = time.monotonic()
    assert read(url)[0] == DATA
    assert time.monotonic() - start >= 1


def test_cuts_that_still_gain_ground_are_resumed_however_many(web, url, settings, device):
    settings(HEADRACE_HTTP_ATTEMPTS=1)
    web.meddle = changed(cut_at=100_000)
    assert read(url, device)[0] == DATA
    assert [request.range.start for request in web.requests[1:]] == list(range(0, MIB, 100_000))


def test_a_server_that_is_silent_or_absent_is_named(settings):
    settings(HEADRACE_HTTP_TIMEOUT=0.1, HEADRACE_HTTP_ATTEMPTS=2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}/data"
        with pytest.raises(hr.StorageError, match="Connection refused") as caught:
            read(url)
        assert caught.value.errno == errno.ECONNREFUSED
        port.listen()
        with pytest.raises(hr.StorageError, match="stalled"):
            read(url)


def test_a_stalled_read_holds_up_no_disk_and_can_be_cancelled(web, url, settings, folder):
    settings(HEADRACE_HTTP_TIMEOUT=3600)
    engine = hr.Engine(threads=1)
    file = hr.File(url, engine=engine)
    web.meddle = changed(cut_at=0, stalls=True)
    transfer = file.read_async(bytearray(MIB))
    wait_until(lambda: len(web.requests) == 2)
    (folder / "data").write_bytes(DATA)
    assert hr.File(folder / "data", engine=engine).read_async(bytearray(MIB)).wait().bytes == MIB
    transfer.cancel()
    with pytest.raises(hr.CancelledError):
        transfer.wait()


def test_ctrl_c_ends_each_wait_for_a_stalled_server(web, url, settings):
    settings(HEADRACE_HTTP_TIMEOUT=3600)
    web.put("model.safetensors.index.json", b'{"weight_map": {"a": "silent", "b": "silent2"}}')
    stalled = []

    def stall(request, reply):
        if "silent" in request.name or request.range.start > 0:
            stalled.append(request)
            return Reply(503, {}, b"x", cut_at=0, stalls=True)
        return reply

    web.meddle = stall
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        root, url = sys.argv[1:]
        for call in (
            lambda: hr.File(root + "silent"),
            lambda: hr.chunks(root + "silent", device="cpu"),
            lambda: hr.matmul(root + "silent", root + "silent", device="cpu"),
            lambda: hr.File(url).read(bytearray(10), 100_000),
            lambda: hr.load(root),
        ):
            try:
                call()
            except KeyboardInterrupt:
                pass
    """
    with running_python(code, f"{web.origin}/", url) as process:
        for count in (1, 2, 3, 4, 6):
            wait_until(lambda count=count: len(stalled) == count)
            process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0


def test_a_stalled_compressed_archive_holds_up_no_disk_and_ends_at_ctrl_c(web, settings, folder):
    settings(HEADRACE_HTTP_TIMEOUT=3600)
    np.savez_compressed(content := io.BytesIO(), a=np.frombuffer(noise(4 * MIB), "uint8"))
    url = web.put("a.npz", content.getvalue())
    (folder / "data").write_bytes(DATA)
    stalled = []

    def stall(request, reply):
        if 2 * MIB in request.range:
            stalled.append(request)
            reply.cut_at, reply.stalls = 0, True

    web.meddle = stall
    code = """
        import signal
        engine = hr.Engine(threads=1)
        def read_and_stop(*_):
            hr.File(sys.argv[2], engine=engine).read_async(bytearray(1 << 20)).wait()
            raise KeyboardInterrupt
        signal.signal(signal.SIGINT, read_and_stop)
        try:
            hr.load(sys.argv[1], engine=engine)
        except KeyboardInterrupt:
            pass
    """
    with running_python(code, url, str(folder / "data")) as process:
        wait_until(lambda: stalled)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0


@pytest.fixture
def stalling_url(web, url, settings):
    """It opens, but no read past its start ever ends."""
    settings(HEADRACE_HTTP_TIMEOUT=3600)
    stall = changed(cut_at=0, stalls=True)
    web.meddle = lambda request, reply: request.range.start > 0 and stall(request, reply)
    return url


@pytest.mark.parametrize(("ending", "status"), [("kept = read", 0), ("sys.exit(3)", 3)])
def test_the_exit_cancels_a_stalled_read(stalling_url, ending, status):
    code = f"""
        def main():
            global kept
            read = hr.File(sys.argv[1]).read_async(bytearray(10), 100_000)
            {ending}
        main()
    """
    with running_python(code, stalling_url) as process:
        assert process.wait(20) == status


def test_one_ctrl_c_ends_the_wait_for_dropped_reads(stalling_url):
    code = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        file = hr.File(sys.argv[1])
        reads = [file.read_async(bytearray(10), 100_000) for _ in range(3)]
        def interrupt_the_drop():
            while reads:
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt_the_drop).start()
        try:
            reads.clear()
            signal.pause()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(code, stalling_url) == ["interrupted"]


def test_a_dropped_read_that_is_only_slow_still_fills_its_buffer(web, url):
    file = hr.File(url)
    web.meddle = at_first(1, lambda *_: time.sleep(0.2))
    file.read_async(memory := bytearray(MIB))
    assert memory == DATA


def test_a_malformed_url_spoils_no_later_one(url):
    with pytest.raises(hr.StorageError, match="malformed"):
        read("http://127.0.0.1:port/data")
    assert read(url)[0] == DATA


def test_a_range_that_spans_the_object_may_be_answered_with_200(web, url, device):
    file = hr.File(url)
    web.meddle = lambda _, reply: Reply(200, {"ETag": reply.headers["ETag"]}, DATA)
    assert read(file, device)[0] == DATA
    with pytest.raises(hr.UnsupportedError, match="ignores Range"):
        file.read(bytearray(MIB - 1), offset=1)


def test_a_range_with_the_status_200_is_not_taken_for_the_object(web, url, device):
    web.meddle = changed(status=200)
    assert read(url, device)[0] == DATA
    web.meddle = lambda *_: Reply(200, {"Content-Range": "bytes 0-2/*"}, b"abc")
    with pytest.raises(hr.StorageError, match="unreadable"):
        read(url)
    web.meddle = lambda *_: Reply(200, {"Content-Range": f"bytes 0-{MIB - 1}/{MIB}"}, DATA)
    assert read(url)[0] == DATA


@pytest.mark.parametrize("least", [1000, 700_000])
def test_ranges_that_are_compressed_on_the_way_are_never_taken(web, least):
    def compress(_, reply):
        if len(reply.body) >= least:
            body = gzip.compress(reply.body)
            reply.body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
            reply.headers |= {"Content-Encoding": "gzip", "Transfer-Encoding": "chunked"}
            reply.headers["Content-Length"] = None

    web.meddle = compress
    with pytest.raises(hr.UnsupportedError, match="Content-Encoding"):
        read(web.put("data", bytes(byte & 15 for byte in DATA)))


def test_an_object_that_is_stored_compressed_is_read_as_stored(web):
    web.meddle = with_headers({"Content-Encoding": "gzip"})
    assert read(web.put("data", stored := gzip.compress(DATA)))[0] == stored


def test_a_server_that_ignores_range_serves_only_small_objects(web, url):
    web.meddle = lambda *_: Reply(200, {}, DATA)
    assert read(url)[0] == DATA
    assert len(web.requests) == 1
    for reply in (
        Reply(200, {}, DATA * 17),
        Reply(200, {"Content-Length": None}, DATA, cut_at=1000),
        Reply(200, {"Content-Encoding": "gzip"}, gzip.compress(b"abc")),
    ):
        web.meddle = lambda *_, reply=reply: reply
        with pytest.raises(hr.UnsupportedError, match="ignores Range"):
            read(url)


@pytest.mark.parametrize(
    ("meddle", "cause"),
    [
        (changed(status=200, body=DATA), "ignores Range"),
        (with_headers({"Content-Range": f"bytes 0-99999/{MIB}"}), "Content-Range is 0-99999"),
        (with_headers({"Content-Range": f"bytes 100000-200000/{MIB}"}), "is 100000-200000"),
        (with_headers({"Content-Range": f"bytes 100000-100009/{MIB}"}), "length is not that"),
        (with_headers({"Content-Range": "bytes 100000-199999/*"}), "unreadable"),
        (with_headers({"Content-Range": None}), "missing"),
    ],
)
def test_other_bytes_than_were_asked_for_are_never_taken(web, url, meddle, cause):
    file = hr.File(url)
    web.meddle = meddle
    with pytest.raises(hr.Error, match=cause):
        file.read(memory := bytearray(100_000), offset=100_000)
    assert not any(memory)


@pytest.mark.parametrize("proof", ["tag", "date", "size"])
def test_an_object_replaced_in_the_middle_of_a_read_is_an_error(web, url, device, proof):
    def replace_after_a_cut(request, reply):
        tag = reply.headers["ETag"]
        if proof != "tag":
            reply.headers |= {"ETag": None, "Last-Modified": tag if proof == "date" else None}
        if len(web.requests) == 2:
            reply.cut_at = 300_000
            web.put(request.name, DATA[::-1] + b"!" * (proof == "size"))

    web.meddle = replace_after_a_cut
    with pytest.raises(hr.FileChangedError, match="replaced after it was opened"):
        read(url, device)


def test_a_removed_object_and_one_without_a_version_are_told_of(web, url):
    web.meddle = with_headers({"ETag": None})
    with pytest.warns(UserWarning, match="no ETag or date"):
        file = hr.File(url)
    assert read(file)[0] == DATA
    web.files.clear()
    with pytest.raises(hr.FileChangedError, match="removed"):
        read(file)


@pytest.mark.parametrize("failure", [Reply(503, {}), Reply(503, {}, b"x", cut_at=0)])
def test_a_mirror_that_keeps_failing_is_left(web, other_web, url, failure):
    mirrors = iter([other_web.put("old", DATA), other_web.put("new", DATA)])
    web.meddle = lambda *_: redirect(next(mirrors))
    file = hr.File(url)
    other_web.meddle = lambda request, _: request.name == "old" and failure
    assert read(file)[0] == DATA


def test_a_redirect_may_expire_again_and_again_while_a_read_gains_ground(web, other_web, url):
    blob = other_web.put("blob", DATA)
    web.meddle = lambda *_: redirect(f"{blob}?t={len(other_web.requests) + 1}")

    def serve_each_ticket_once(request, reply):
        reply.cut_at = 300_000
        return not request.target.endswith(f"={len(other_web.requests)}") and Reply(403, {})

    other_web.meddle = serve_each_ticket_once
    assert read(url)[0] == DATA


@pytest.mark.parametrize("status", [403, 404, 500])
def test_an_error_names_the_server_that_a_redirect_led_to(web, other_web, url, settings, status):
    settings(HEADRACE_HTTP_ATTEMPTS=1)
    web.meddle = lambda *_: redirect(f"{other_web.origin}/{SECRET}?{SECRET}")
    other_web.meddle = lambda *_: Reply(status, {})
    with pytest.raises(hr.Error, match=f"{status}, after a redirect to {other_web.origin}") as got:
        read(url)
    assert SECRET not in str(got.value)


def test_a_relative_redirect_may_have_a_long_body(web, url):
    moved = Reply(302, {"Location": "bucket/data"}, b"x" * MIB)
    web.meddle = lambda request, _: request.name == "old" and moved
    assert read(f"{web.origin}/old")[0] == DATA


@pytest.mark.parametrize(
    ("target", "cause"), [("/again", "over 10 times"), ("file:///dev/null", "no http or https")]
)
def test_a_redirect_that_leads_nowhere_is_an_error(web, url, target, cause):
    web.meddle = lambda *_: redirect(target)
    with pytest.raises(hr.StorageError, match=cause):
        read(url)


@pytest.mark.parametrize(
    ("variables", "end", "cause"),
    [
        ({}, "\r\nX: 1", "control character"),
        ({}, "\0", "control character"),
        ({"HEADRACE_BEARER_TOKEN": "a\r\nX: 1"}, "", "control character"),
        ({"HEADRACE_HTTP_TIMEOUT": "nan"}, "", "HEADRACE_HTTP_TIMEOUT is 'nan'"),
        ({"HEADRACE_HTTP_ATTEMPTS": "0"}, "", "from 1 to 100"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(web, url, settings, variables, end, cause):
    settings(HEADRACE_BEARER_ORIGINS=web.origin, **variables)
    with pytest.raises(ValueError, match=cause):
        read(url + end)
    assert not web.requests
