"""Every target, and nowhere else. They hold cold, on every CPU, and are never scaled."""

from typing import NamedTuple

FAITHFUL, ANY, PLAIN = "the faithful peer", "any peer", "transformers"
LEAST_ROUNDS = 6  # a ratio from fewer gets no verdict


class Speed(NamedTuple):
    """How many times the speed of the fastest peer of a group."""

    factor: float
    group: str


def speeds(model, vnni):
    """For each row, the targets of `exact` and `int8`."""
    factors = {
        "decode": (2 if is_smollm2(model) else 2.5, 2),
        "unfiltered": (2, 2),
        "top-p": (2, 2),
        "penalty": (2, 2),
        "at-900": (2, 2),
        "at-4000": (2, 2),
        "batch": (1.7, 4 if vnni else 2.5),
        "prefill": (1.4, 2),
        "score": (1.6, 2.5),
    }
    table = {row: {"exact": Speed(exact, FAITHFUL), "int8": Speed(int8, ANY)} for row, (exact, int8) in factors.items()}
    return table | {
        "sentences": {"exact": Speed(2, PLAIN), "int8": Speed(6, PLAIN)},
        "startup": {"exact": Speed(4, PLAIN), "int8": Speed(4, PLAIN)},
    }


def largest_error(float32_error):
    """Of `exact`'s log-probabilities from float64, given transformers' own error in float32."""
    return max(0.001, 2 * float32_error)


def int8_quality(model):
    """The largest KL divergence, and the least share of positions with the same top token."""
    return (0.003, 0.965) if is_smollm2(model) else (0.002, 0.97)


def megabytes(engine, parameters, file_bytes):
    return (file_bytes + 1.25 * parameters if engine == "exact" else 1.5 * parameters) / 1e6 + 250


FIRST_RUN_SECONDS = 60

# benchmarks/serving.py: for each row, one of our servers, what it is compared with, and the least ratio of speeds.
SERVING = {
    "one": [("exact", FAITHFUL, 2), ("exact", "exact in process", 0.9), ("int8", "int8 in process", 0.9)],
    "sixteen": [
        ("exact", FAITHFUL, 1.5),
        ("int8", ANY, 3),
        ("exact", "exact in process", 0.9),
        ("int8", "int8 in process", 0.9),
    ],
    "schema": [("exact", FAITHFUL, 2), ("exact", "exact without the schema", 1)],
}


def is_smollm2(model):
    return "smollm2" in model.lower()
