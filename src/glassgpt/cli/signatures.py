"""From a command's function to what typer needs: shared flags spelled out, and help in the words of a command line."""

import glob
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from inspect import Parameter, Signature, getdoc, signature
from typing import Annotated, Any, get_args

from typer import Option, Typer
from typer.core import TyperCommand
from typer.models import ArgumentInfo, ParameterInfo

from glassgpt.errors import use_flags
from glassgpt.flags import Flag

WINDOWS = sys.platform == "win32"
FILE_LISTS = ("file", "files", "val")  # the parameters that may hold several inputs
# What help shows for a flag's value, where the last word of its name would not do.
PLACEHOLDERS = {
    **dict.fromkeys(("field", "join", "keep", "label"), "FIELD"),
    **dict.fromkeys(("config", "file", "val"), "FILE"),
    **dict.fromkeys(("format", "read_as", "to"), "FORMAT"),
    **dict.fromkeys(("prompt", "separator", "stop"), "TEXT"),
    "by": "UNIT",
    "from_": "MODEL",
    "include_path": "FOLDER",
    "out": "PATH",
}


class FlagsOf:
    """Annotates a command's parameter that stands for many flags, and gets their values as a dict.

    They are the arguments of a function or a dataclass that are marked with a `Flag`, or those of them in `names`.
    `defaults` replace their own.
    """

    def __init__(self, source: Callable[..., Any], *names: str, group: str | None = None, **defaults: Any) -> None:
        self.parameters = [
            _as_option(parameter.replace(default=defaults.get(parameter.name, parameter.default)), flag, group)
            for parameter in signature(source).parameters.values()
            if (flag := _marker(parameter, Flag)) and (not names or parameter.name in names)
        ]


def add_command(app: Typer, name: str | None, command: Callable[..., None] | Typer) -> None:
    """Add a function, or a group of them."""
    if not isinstance(command, Typer):
        app.command(name, cls=Command, help=_examples_unwrapped(command))(_spelled_out(command))
        return
    group = Typer(rich_markup_mode=None, help=command.info.help)
    for member in command.registered_commands:
        assert member.callback is not None
        add_command(group, member.name, member.callback)
    app.add_typer(group, name=name)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a flag that is repeated, where typer would drop all but its last value."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for one, times in Counter(given).items():
            if times > 1 and not one.multiple:
                ctx.fail(f"{max(one.opts, key=len)} is given {times} times, and this command takes only one")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        use_flags({str(one.name): max(one.opts, key=len) for one in self.params if one.param_type_name == "option"})
        return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """typer puts braces around a required argument."""
        return [piece.replace("{", "").replace("}", "") for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Put flags under their headings, which typer does only in its boxed style."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for one in self.get_params(ctx):
            if record := one.get_help_record(ctx):
                if one.param_type_name == "argument":
                    sections["Arguments"].append((str(one.name).upper(), record[1]))
                else:
                    sections.setdefault(getattr(one, "rich_help_panel", None) or "Options", []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


def _examples_unwrapped(command: Callable[..., None]) -> str:
    """An example can be copied only if it stays on one line, which a backspace before its paragraph asks for."""
    return (getdoc(command) or "").replace("\n\nExample:", "\n\n\b\nExample:")


def _spelled_out(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with a parameter for each flag that a `FlagsOf` stands for."""
    own = signature(command).parameters.values()

    def call(**values: Any) -> None:
        for name in FILE_LISTS:
            if WINDOWS and isinstance(values.get(name), list):
                values[name] = [path for pattern in values[name] for path in _matches(pattern)]
        for parameter in own:
            if shared := _marker(parameter, FlagsOf):
                values[parameter.name] = {one.name: values.pop(one.name) for one in shared.parameters}
        command(**values)

    def parameters() -> Iterator[Parameter]:
        for parameter in own:
            shared = _marker(parameter, FlagsOf)
            yield from shared.parameters if shared else [parameter]

    call.__name__, call.__doc__, call.__annotations__ = command.__name__, command.__doc__, {}
    call.__signature__ = Signature([_with_placeholder(one) for one in parameters()])  # type: ignore[attr-defined]
    return call


def _matches(pattern: str) -> list[str]:
    """Windows' shells leave wildcards to the program. typer would expand them in a prompt too."""
    return sorted(glob.glob(pattern.replace("[", "[[]"))) or [pattern]  # noqa: PTH207  # a pattern may be absolute


def _as_option(parameter: Parameter, flag: Flag, group: str | None) -> Parameter:
    kind = flag.kind or get_args(parameter.annotation)[0]
    name = "--" + parameter.name.rstrip("_").replace("_", "-")
    if parameter.default is True:
        name += f"/--no-{name[2:]}"
    option = Option(*(flag.names or [name]), help=flag.help, rich_help_panel=flag.group or group)
    return parameter.replace(annotation=Annotated[kind, option])


def _with_placeholder(parameter: Parameter) -> Parameter:
    """Have help show N, X or a name for a value, where typer would show its Python type."""
    kind, info = get_args(parameter.annotation)[0], copy(_marker(parameter, ParameterInfo))
    kinds, name = (kind, *get_args(kind)), parameter.name.rstrip("_").upper()
    if info.metavar is None and bool not in kinds:
        number = "N" if int in kinds else "X" if float in kinds else None
        word = PLACEHOLDERS.get(parameter.name, name.rpartition("_")[2])
        info.metavar = name if isinstance(info, ArgumentInfo) else number or word
    return parameter.replace(kind=Parameter.KEYWORD_ONLY, annotation=Annotated[kind, info])


def _marker(parameter: Parameter, kind: type) -> Any:
    return next((item for item in getattr(parameter.annotation, "__metadata__", ()) if isinstance(item, kind)), None)
