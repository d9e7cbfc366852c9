"""Small etcd snapshots in bbolt's format, written from its layout and not from kubexm's reader."""

import hashlib
import struct

PAGE = 512
MARKER = "/registry/configmaps/kube-system/kubeadm-config"


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _page(number, kind, elements):
    """An element is a key, and a leaf's value or a branch's page."""
    heads, body = b"", b""
    for place, (key, value) in enumerate(elements):
        distance = 16 * (len(elements) - place) + len(body)
        if kind == 1:
            heads, body = heads + struct.pack("<IIQ", distance, len(key), value), body + key
        else:
            heads += struct.pack("<IIII", 0, distance, len(key), len(value))
            body += key + value
    overflow = (15 + len(heads + body)) // PAGE
    return struct.pack("<QHHI", number, kind, len(elements), overflow) + heads + body


def database(history, fan=3, newer=0):
    """Make a file from keys in the order of their writing. One that begins with - is deleted.

    A page has up to `fan` elements, and with 0 the bucket is inline. `newer` is the current one of
    the two meta pages; the other leads to an empty database.
    """
    data = bytearray(2 * PAGE)

    def add(kind, elements):
        number = len(data) // PAGE
        data.extend(_page(number, kind, elements))
        data.extend(bytes(-len(data) % PAGE))
        return number

    level = []
    for number, entry in enumerate(history, 1):
        key, tombstone = entry.lstrip("-").encode(), b"t" if entry[0] == "-" else b""
        revision = struct.pack(">QcQ", number, b"_", 0) + tombstone
        level.append((revision, b"\x0a" + _varint(len(key)) + key + b"\x2a\x05value"))
    bucket, kind = bytes(16) + _page(0, 2, level), 2
    while fan and (kind == 2 or level[1:]):
        groups = [level[at : at + fan] for at in range(0, len(level), fan)]
        level, kind = [(group[0][0], add(kind, group)) for group in groups], 1
        bucket = struct.pack("<QQ", level[0][1], 0)
    empty = bytes(16) + _page(0, 2, [])
    roots = [add(2, [(b"key", empty)]), add(2, [(b"auth", empty), (b"key", bucket)])]
    for number in (0, 1):
        is_newer = number == newer
        fields = (0xED0CDAED, 2, PAGE, 0, roots[is_newer], 0, 0, len(data) // PAGE, 7 + is_newer)
        struct.pack_into("<QHHIIIIIQQQQQ", data, number * PAGE, number, 4, 0, 0, *fields)
    return bytes(data)


def with_checksum(data):
    return data + hashlib.sha256(data).digest()
