"""The .hrz format in plain NumPy, written from docs/reference/hrz.md alone."""

import io
import json
import struct

import numpy as np

SIGNATURE = bytes.fromhex("89 48 52 5a 0d 0a 1a 0a")
BLOCK = 262_144
ENTRY = np.dtype([("offset", "<u8"), ("size_and_kind", "<u4"), ("checksum", "<u4")])


def _crc_table():
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ ((table & 1) * np.uint32(0x82F63B78))
    return table.tolist()


CRC_TABLE = _crc_table()


def crc32c(data):
    remainder = 0xFFFFFFFF
    for byte in data:
        remainder = (remainder >> 8) ^ CRC_TABLE[(remainder ^ byte) & 0xFF]
    return remainder ^ 0xFFFFFFFF


def padded(data):
    return data + bytes(-len(data) % 16)


def header_at(content, start):
    return bytes(content[start : start + 8 + int.from_bytes(content[start : start + 8], "little")])


def plain_blocks(header):
    """Where each block's plain bytes lie in the safetensors file, in the order of the table."""
    for name, entry in json.loads(header[8:]).items():
        if name != "__metadata__":
            begin, end = (len(header) + offset for offset in entry["data_offsets"])
            yield from (slice(at, min(at + BLOCK, end)) for at in range(begin, end, BLOCK))


def table_of(content):
    """It is a view, so a `bytearray` can be changed through it."""
    start = 32 + len(padded(header_at(content, 32)))
    return np.frombuffer(content, ENTRY, int.from_bytes(content[16:24], "little"), start)


def front_checksum(content):
    return crc32c(content[16 : 32 + len(padded(header_at(content, 32))) + table_of(content).nbytes])


def read_table(entries, bits):
    """For each slot: its entry's value, frequency and start."""
    entries = np.frombuffer(entries, [("value", "u1"), ("start", "<u2")])
    starts = entries["start"].astype(np.int64)
    frequencies = np.diff(starts, append=1 << bits)
    assert starts[0] == 0
    assert frequencies.min() >= 1
    return [np.repeat(column, frequencies) for column in (entries["value"], frequencies, starts)]


def decode_stream(stream, tables, bits, rows):
    """Fills the coded planes of a segment's rows, whose axes are the row, number and plane."""
    states = np.frombuffer(stream, "<u4", 32).astype(np.int64)
    words = np.frombuffer(stream, "<u2", offset=128)
    for row in rows:
        for plane in sorted(tables, reverse=True):
            values, frequencies, starts = tables[plane]
            for step in range(4):
                slots = states % (1 << bits)
                row[step::4, plane] = values[slots]
                states = frequencies[slots] * (states >> bits) + slots - starts[slots]
                low = np.flatnonzero(states < 1 << 15)
                states[low] = (states[low] << 16) + words[: len(low)]
                words = words[len(low) :]
    assert len(words) == 0
    assert (states == 1 << 15).all()


def decode_planes(stored, plain_size):
    take = io.BytesIO(stored).read
    size, rotated, constant_mask, coded_mask = take(4)
    arguments, stream_words = take(8), struct.unpack("<8H", take(16))
    constant = [plane for plane in range(size) if constant_mask >> plane & 1]
    coded = [plane for plane in range(size) if coded_mask >> plane & 1]
    raw = [plane for plane in range(size) if plane not in constant + coded]
    bits = {1: 12, 2: 12, 4: 11, 8: 10}[size]

    rows = np.zeros((plain_size // (128 * size), 128, size), np.uint8)
    for row in rows:
        for plane in raw:
            row[:, plane] = np.frombuffer(take(128), np.uint8)
    rows[..., constant] = [arguments[plane] for plane in constant]
    streams = [take(2 * words) for words in stream_words if words]
    tables = {plane: read_table(take(3 * (arguments[plane] + 1)), bits) for plane in coded}
    count = 32_768 // (128 * size)
    for number, stream in enumerate(streams):
        decode_stream(stream, tables, bits, rows[number * count : (number + 1) * count])
    if rotated:
        last = rows.view("<u2")[..., -1]
        last[:] = last >> 1 | last << 15
    plain = rows.tobytes() + take()
    assert len(plain) == plain_size
    return plain


def decompress(content):
    """Gives the safetensors file."""
    signature, version, checksum, _, size = struct.unpack_from("<8sIIQQ", content)
    assert (signature, version, checksum) == (SIGNATURE, 1, front_checksum(content))
    header = header_at(content, 32)
    plain = bytearray(header.ljust(size, b"\0"))
    for place, entry in zip(plain_blocks(header), table_of(content).tolist(), strict=True):
        offset, size_and_kind, checksum = entry
        kind, stored_size = divmod(size_and_kind, 1 << 24)
        stored = content[offset : offset + stored_size]
        assert kind in (0, 1)
        plain[place] = decode_planes(stored, place.stop - place.start) if kind else stored
        assert crc32c(plain[place]) == checksum
    return bytes(plain)


def wrap(plain):
    """An .hrz file of raw blocks, which lie in the reverse of the table's order."""
    header = header_at(plain, 0)
    blocks = [plain[place] for place in plain_blocks(header)]
    body = b"".join(map(padded, reversed(blocks)))
    table = np.zeros(len(blocks), ENTRY)
    offset = 32 + len(padded(header)) + table.nbytes + len(body)
    for number, block in enumerate(blocks):
        offset -= len(padded(block))
        table[number] = offset, len(block), crc32c(block)
    covered = struct.pack("<QQ", len(blocks), len(plain)) + padded(header) + table.tobytes()
    return struct.pack("<8sII", SIGNATURE, 1, crc32c(covered)) + covered + body


def wrap_folder(folder):
    """Replaces the folder's safetensors files and their indexes."""
    for path in list(folder.rglob("*.safetensors*")):
        content = path.read_bytes()
        renamed = path.with_name(path.name.replace(".safetensors", ".hrz"))
        renamed.write_bytes(content if path.suffix == ".json" else wrap(content))
        path.unlink()
    return folder
