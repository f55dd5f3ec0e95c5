"""Seeded damage to bytes and to JSON. `rng` is a `random.Random`."""

import copy

EDGES = [0, 1, 2, 3, 7, 31, 33, 255, 1025, 1 << 16, 1 << 24, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 63, (1 << 64) - 1]
_VALUES = [*EDGES, -1, 10**30, 0.0, 0.5, -1.5, 1e-300, 1e300, None, True, False, "", "x", "\0", "中", [], [[]], {}]


def flipped(data, rng):
    result = bytearray(data)
    for bit in rng.sample(range(8 * len(data)), min(rng.choice([1, 1, 2, 8]), 8 * len(data))):
        result[bit // 8] ^= 1 << bit % 8
    return bytes(result)


def truncated(data, rng):
    return data[: rng.randrange(len(data) or 1)]


def damaged(data, rng):
    """Sizes and counts stand near a file's start, so positions lean that way."""
    at = int(len(data) * rng.random() ** 3)
    width = rng.choice([1, 2, 4, 8])
    span = rng.randrange(1, 64)
    number = (rng.choice(EDGES) % (1 << 8 * width)).to_bytes(width, "little")
    return rng.choice(
        [
            lambda: data[:at] + flipped(data[at : at + span], rng) + data[at + span :],
            lambda: data[:at] + number + data[at + width :],
            lambda: data[:at] + data[at + span :],
            lambda: data[: at + span] + data[at:],
            lambda: truncated(data, rng),
        ]
    )()


def changed(value, rng):
    """A copy of parsed JSON in which one member, at any depth, is replaced or gone."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.05:
        near = [value - 1, value + 1, value * 2, str(value)] if isinstance(value, int | float) else []
        near += [value.upper(), value * 2, value[:-1]] if isinstance(value, str) else []
        return rng.choice(near if near and rng.random() < 0.4 else _VALUES)
    result = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del result[key]
    else:
        result[key] = changed(value[key], rng)
    return result
