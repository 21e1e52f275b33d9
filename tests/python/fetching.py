"""An object to serve, a way to read it, and ways to meddle with the replies."""

import itertools

from machine import MIB
from references import noise
from web import Reply

import headrace as hr

DATA = noise(MIB)
SECRET = "hunter2"


def read(url, device="cpu"):
    """The bytes and the notes."""
    file = hr.File(url) if isinstance(url, str) else url
    memory = hr.empty(file.size, "uint8", device=device)
    notes = file.read(memory).notes
    return memory.numpy().tobytes(), "; ".join(notes)


def at_first(count, meddle):
    calls = itertools.count()
    return lambda request, reply: meddle(request, reply) if next(calls) < count else None


def changed(**fields):
    return lambda _, reply: Reply(**(vars(reply) | fields))


def with_headers(headers):
    return lambda _, reply: reply.headers.update(headers)


def redirect(target, status=302):
    return Reply(status, {"Location": target}, b"Moved")
