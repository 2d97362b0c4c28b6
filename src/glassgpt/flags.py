"""Marking an argument as one that commands take too, so that it is declared in one place."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flag:
    """Goes in the annotation of a field or a parameter: `seed: Annotated[int, Flag("Help text.")] = 0`."""

    help: str
    kind: Any = None  # the flag's type, where a command line cannot give all that Python can
    group: str | None = None  # a heading in --help
    names: tuple[str, ...] = ()  # such as ("--out", "-o"), where the argument's own name will not do
