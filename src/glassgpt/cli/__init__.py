"""The `glassgpt` command. Each subcommand is the function `command` of its own module, imported only when it runs."""

from glassgpt.cli.app import COMMANDS, main, run

__all__ = ["COMMANDS", "main", "run"]
