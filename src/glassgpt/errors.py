"""The one error that bad input raises, and the checks that raise it."""

import math
import reprlib
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any


class GlassGPTError(ValueError):
    """Bad input. The message is one line that names the cause and the cure."""


def check_int(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Return `value` as an int if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise GlassGPTError(f"{name} must be a whole number {_span(low, high)}, not {reprlib.repr(value)}")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float = 1e30) -> float:
    """Return `value` as a float if it is a number from `low` to `high`, which NaN never is."""
    if isinstance(value, Real) and not isinstance(value, bool) and value <= high and not value < low:
        return float(value)
    raise GlassGPTError(f"{name} must be a number {_span(low, high)}, not {reprlib.repr(value)}")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise GlassGPTError(f"{name} must be one of {', '.join(choices)}, not {reprlib.repr(value)}")


def require(module: str, extra: str, purpose: str) -> None:
    """Turn a missing optional dependency into the command that installs it."""
    if find_spec(module) is None:
        raise GlassGPTError(f"{purpose} needs {module}: in the glassgpt checkout, run pip install '.[{extra}]'")


def _span(low: float, high: float) -> str:
    return f"of at least {low:,}" if high >= 1e30 else f"from {low:,} to {high:,}"
