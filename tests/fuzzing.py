"""Seeded damage to files."""

import random
import re

from gpueval import GpuevalError

_TOKENS = [
    b"",
    b"nan",
    b"-inf",
    b"1e999",
    b"-1",
    b"0",
    b"9" * 30,
    b"null",
    b"[]",
    b"{}",
    b'""',
    b"\xff",
    b"\x00",
    b"\n",
    b",",
]


def mutate(data, rng):
    start = rng.randrange(len(data))
    end = min(len(data), start + rng.randrange(1, 30))
    word = rng.choice(list(re.finditer(rb"[\w.+-]+", data)))
    return rng.choice(
        [
            data[:start],
            data[:start] + data[end:],
            data[:end] + data[start:],
            data[:start] + bytes([rng.randrange(256)]) + data[start + 1 :],
            data[:start] + rng.choice(_TOKENS) + data[start:],
            *(data[: word.start()] + token + data[word.end() :] for token in rng.sample(_TOKENS, 4)),
        ]
    )


def fuzz(path, read, rounds=200):
    """Damage the file again and again. `read()` may only return or raise a GpuevalError, and has to do both."""
    clean, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(rounds):
        path.write_bytes(mutate(clean, rng))
        try:
            read()
        except GpuevalError:
            refused += 1
    path.write_bytes(clean)
    assert 0 < refused < rounds
