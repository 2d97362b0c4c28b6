"""The one error that bad input raises, and the checks that raise it.

A message names an argument in backticks, as Python spells it: "lower `top_k`", "add `overwrite=True`". A command shows
the same message with its own flags in their place.
"""

import math
import re
import reprlib
import warnings
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

# `name`, `name=value`, or the start of what the checks below say.
_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]+))?`|^(\w+)(?= must be )")
_flags: dict[str, str] = {}  # of the running command, by argument


class GlassGPTError(ValueError):
    """Bad input. The message is one line that names the cause and the cure."""


class GlassGPTWarning(UserWarning):
    """Something that the user should know about a result, such as input that was left unused."""


def warn(message: str) -> None:
    """A warning in Python, which a command prints as a note."""
    warnings.warn(message, GlassGPTWarning, stacklevel=3)


def warn_if_cut(dropped: int) -> None:
    """For a result that has no place to say how much of its prompt was cut."""
    if dropped:
        message = f"the prompt is longer than the model reads at once, so its first {dropped:,} tokens were cut"
        warnings.warn(message, GlassGPTWarning, stacklevel=3)


def use_flags(flags: Mapping[str, str]) -> None:
    """Tell `spell` the flags of the command that is running."""
    _flags.clear()
    _flags.update(flags)


def spell(message: str) -> str:
    """A message as its reader needs it: under a command, with flags where it names arguments."""

    def as_flag(match: re.Match[str]) -> str:
        flag, value = _flags.get(match[1] or match[3]), match[2]
        if flag is None:
            return match[0]
        if value == "False":
            return flag.replace("--", "--no-", 1)
        return flag if value in (None, "True") else flag + " " + value.strip("'\"")

    return _ARGUMENT.sub(as_flag, message)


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


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword argument that is not a setting, and name the nearest that is."""
    for name in given:
        if name not in known:
            nearest = get_close_matches(name, known, 1)
            cure = f"did you mean `{nearest[0]}`?" if nearest else f"there are {', '.join(known)}"
            raise GlassGPTError(f"there is no setting {reprlib.repr(name)}; {cure}")


def require(module: str, extra: str, purpose: str) -> None:
    """Turn a missing optional dependency into the command that installs it."""
    if find_spec(module) is None:
        raise GlassGPTError(f"{purpose} needs {module}: in the glassgpt checkout, run pip install '.[{extra}]'")


def _span(low: float, high: float) -> str:
    return f"of at least {low:,}" if high >= 1e30 else f"from {low:,} to {high:,}"
