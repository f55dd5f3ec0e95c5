"""neuralnet.cpp's container, laid out by hand from its specification."""

import hashlib
import struct

import numpy as np

NOTHING = bytes(8)  # an empty section


def record(**fields):
    parts = [struct.pack("<I", len(fields))]
    for key, value in fields.items():
        kind, data = (
            (1, value.encode())
            if isinstance(value, str)
            else (2 * isinstance(value, list), np.array(value, "<u8").tobytes())
        )
        parts += [struct.pack("<I", len(key)), key.encode(), struct.pack("<BI", kind, len(data)), data]
    return struct.pack("<Q", len(b"".join(parts))) + b"".join(parts)


def entry(kind, cols, aux, payload, precision=0, rows=1):
    return struct.pack("<BBQQQQ", kind, precision, rows, cols, len(aux), len(payload)) + aux + payload


def container(version, body, role=0):
    data = b"NNNN" + struct.pack("<IB", version, 0) + bytes([role] * (version >= 7)) + body + NOTHING
    return data + hashlib.sha256(data).digest() + b"NNEND" if version == 8 else data
