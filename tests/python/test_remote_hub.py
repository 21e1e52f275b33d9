"""An imitation of the Hugging Face Hub: its redirects, its rate limit and its token."""

import os
import subprocess
import sys
import time

import pytest
from fetching import DATA, SECRET, at_first, read, redirect
from web import Reply

import headrace as hr

FILE = "org/model/resolve/main/data"


@pytest.fixture
def hub(web, settings):
    settings(HF_ENDPOINT=web.origin)
    return web


def test_redirects_are_followed_once_and_again_when_they_expire(hub, other_web, settings):
    settings(HF_TOKEN=SECRET)
    blob = other_web.put("blob", DATA)
    ticket = 0
    hub.meddle = lambda request, _: (
        redirect("/cache/data", 307) if request.name == FILE else redirect(f"{blob}?t={ticket}")
    )
    other_web.meddle = lambda request, _: request.target[-1] != str(ticket) and Reply(403, {})
    file = hr.File(f"{hub.origin}/{FILE}")
    assert (read(file)[0], len(hub.requests)) == (DATA, 2)
    ticket = 1
    assert (read(file)[0], read(file)[0], len(hub.requests)) == (DATA, DATA, 4)
    assert {request.headers["Authorization"] for request in hub.requests} == {f"Bearer {SECRET}"}
    assert not any(SECRET in str(request.headers) for request in other_web.requests)


def test_a_file_is_resolved_without_a_range_also_after_a_rename_or_an_expiry(hub, other_web):
    blob = other_web.put("blob", DATA)
    hub.meddle = lambda request, _: redirect(blob if request.name == FILE else f"/{FILE}")
    file = hr.File(f"{hub.origin}/old/name/resolve/main/data")
    other_web.meddle = at_first(1, lambda *_: Reply(403, {}))
    assert read(file)[0] == DATA
    assert [request.headers["Range"] for request in hub.requests] == [None] * 4
    assert all(request.range for request in other_web.requests)


@pytest.mark.parametrize("content", [b"", b"abc", DATA * 17], ids=["empty", "short", "long"])
def test_a_mirror_that_serves_a_file_itself_is_then_asked_for_ranges(hub, content):
    assert read(hub.put(FILE, content))[0] == content
    first, *later = ("Range" in request.headers for request in hub.requests)
    assert (first, set(later)) == (False, {True})


def test_a_rate_limit_is_waited_out_even_past_the_timeout(hub, settings):
    settings(HEADRACE_HTTP_TIMEOUT=0.5, HEADRACE_HTTP_ATTEMPTS=2)
    renewal = time.monotonic() + 1
    limited = Reply(429, {"RateLimit": '"resolvers";r=0;t=1'})
    hub.meddle = lambda *_: time.monotonic() < renewal and limited
    assert read(hub.put(FILE, b"abc"))[0] == b"abc"


def test_a_rate_limit_that_lasts_for_hours_is_an_error_at_once(hub):
    hub.meddle = lambda *_: Reply(429, {"RateLimit": '"resolvers";r=0;t=7200'})
    with pytest.raises(hr.StorageError, match=r"429.*try again in 7200 s"):
        read(hub.put(FILE, b"abc"))
    assert len(hub.requests) == 1


def test_the_token_goes_to_no_other_server(hub, other_web, settings):
    settings(HF_TOKEN=SECRET)
    url = hub.put("data", b"abc")
    other_web.meddle = lambda *_: redirect(url)
    hr.File(f"{other_web.origin}/data")
    assert {each.headers["Authorization"] for each in hub.requests + other_web.requests} == {None}


def test_the_token_is_the_one_that_huggingface_hub_sends(hub, settings, tmp_path):
    pytest.importorskip("huggingface_hub")
    for folder in (".cache/huggingface", "home"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "token").write_text(f"from-{folder}\r\n")
    steps = [
        {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"},
        {"SCRATCH": str(tmp_path), "HF_HOME": "$SCRATCH/home"},
        {"HF_HOME": "/nowhere", "HF_TOKEN_PATH": "${SCRATCH}/.cache/huggingface/token"},
        {"HUGGING_FACE_HUB_TOKEN": "old"},
        {"HF_TOKEN": "new"},
        {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "Yes"},
    ]
    # The library reads some variables as it is imported, so it gets a process of its own.
    code = f"""if True:
        import importlib, os
        from huggingface_hub import constants, utils
        for step in {steps!r}:
            os.environ.update(step)
            importlib.reload(constants)
            print(utils.build_hf_headers().get("authorization"))
    """
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    theirs = subprocess.check_output([sys.executable, "-c", code], env=offline, text=True)
    for step in steps:
        settings(**step)
        hr.File(hub.put("data", b"abc"))
    assert [str(each.headers["Authorization"]) for each in hub.requests] == theirs.splitlines()
    assert len(set(theirs.splitlines())) == 5
