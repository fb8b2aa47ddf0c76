"""Writes GGUF headers."""

import struct

KINDS = {int: 4, float: 6, str: 8, list: 9}


def _pack(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        return struct.pack("<IQ", KINDS[type(value[0])], len(value)) + b"".join(map(_pack, value))
    return struct.pack("<I" if isinstance(value, int) else "<f", value)


def gguf(values):
    pairs = (_pack(key) + struct.pack("<I", KINDS[type(value)]) + _pack(value) for key, value in values.items())
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(values)) + b"".join(pairs)
