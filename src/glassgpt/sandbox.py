"""Running a Jinja template that came with a download.

Jinja's own sandbox keeps a template away from Python's internals, but lets it loop or allocate without end. Here every
value that a template makes is charged to a budget, and what could make a huge value in one step is measured first.
"""

import json
import reprlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from time import thread_time
from typing import Any, NoReturn

from jinja2 import nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from glassgpt.errors import GlassGPTError

MAX_SOURCE = 250_000  # characters
MAX_VALUE = 1 << 24  # characters in any one value, the result included
MAX_TOTAL = 1 << 27  # in all the values of one run
MAX_SECONDS = 2.0  # of the thread's own CPU time, so that a busy machine changes nothing

# What chat templates use. Those left out, such as center and format, take a width and allocate it.
FILTERS = """abs capitalize count d default dictsort first float indent int items join last length list lower map max
    min reject rejectattr replace reverse safe select selectattr sort string title tojson trim unique upper""".split()  # noqa: SIM905
METHODS = """capitalize count endswith find get index isalpha isdigit isspace items join keys lower lstrip partition
    removeprefix removesuffix replace rfind rpartition rsplit rstrip split splitlines startswith strip title upper
    values""".split()  # noqa: SIM905


class Budget:
    def __init__(self) -> None:
        self.left, self.deadline, self.steps = MAX_TOTAL, thread_time() + MAX_SECONDS, 0

    def spend(self, size: int) -> None:
        self.left -= size
        if size > MAX_VALUE or self.left < 0:
            raise GlassGPTError(f"it makes too much text; the limit is {MAX_VALUE:,} characters")
        self.steps += 1 + size // 256
        if self.steps > 64:  # reading the clock costs more than most steps
            self.watch_clock()

    def watch_clock(self) -> None:
        self.steps = 0
        if thread_time() > self.deadline:
            raise GlassGPTError(f"it runs for more than {MAX_SECONDS:g} s")

    def charge(self, value: Any) -> Any:
        self.spend(self.size(value))
        return value

    def size(self, value: Any) -> int:
        """About how long a value would be in print. A list counts an item each time that it holds it."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int) and value.bit_length() > 64:
            raise GlassGPTError("it makes too large a number")
        if isinstance(value, dict | list | tuple | _VIEWS):
            self.spend(8 * len(value))
            return sum(2 + self.size(item) for item in (value.items() if isinstance(value, dict) else value))
        return 1


_VIEWS: Any = type({}.keys()) | type({}.values()) | type({}.items())
_budget: ContextVar[Budget] = ContextVar("budget")


class Template:
    """Compiled once, and then safe to render from any thread. Whatever goes wrong in it is a GlassGPTError."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise GlassGPTError(f"the chat template has {len(source):,} characters; the limit is {MAX_SOURCE:,}")
        try:
            environment = Environment()
            tree = Charging().visit(environment.parse(source))
            self._compiled = environment.from_string(tree.set_environment(environment))
        except Exception as error:
            raise GlassGPTError(f"the chat template cannot be read: {error}") from None

    def render(self, **variables: Any) -> str:
        budget = Budget()
        token = _budget.set(budget)
        try:
            return budget.charge(self._compiled.render(**variables))
        except Refusal as refusal:
            raise GlassGPTError(f"the chat template refuses these messages: {refusal!s:.300}") from None
        except Exception as error:
            raise GlassGPTError(f"the chat template failed: {error!s:.300}") from None
        finally:
            _budget.reset(token)


class Refusal(Exception):
    """What a template raises itself."""


class Environment(ImmutableSandboxedEnvironment):
    """Renders as transformers does, with the names that it provides."""

    intercepted_binops = frozenset(["*", "**", "%"])

    def __init__(self) -> None:
        extensions = [GenerationTag, "jinja2.ext.loopcontrols"]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        filters: dict[str, Any] = self.filters | {"tojson": _to_json}
        # A filter that is not allowed fails only if it runs: it may be in a part for tools, which never does.
        self.filters = {
            name: _metered(name, one) if name in FILTERS else _barred(name) for name, one in filters.items()
        }
        self.filters["_charge"] = _charge
        tests: dict[str, Any] = self.tests
        self.tests = {name: _metered(name, test) for name, test in tests.items()}
        self.globals = {name: self.globals[name] for name in ("range", "dict")}
        self.globals |= {"namespace": QuietNamespace, "raise_exception": _refuse, "strftime_now": _now}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        plain = isinstance(obj, str | int | float | list | tuple | dict | type)
        return super().is_safe_attribute(obj, attr, value) and (not plain or attr in METHODS)

    def wrap_str_format(self, value: Any) -> None:
        """Jinja would hand out its own str.format before asking `is_safe_attribute`."""

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        if isinstance(text := getattr(function, "__self__", None), str):
            if function.__name__ == "join":  # the filter's arguments, the other way round
                arguments = _measure("join", (*arguments, text), named)[:-1]
            else:
                arguments = _measure(function.__name__, (text, *arguments), named)[1:]
        return super().call(context, function, *arguments, **named)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget, numbers = _budget.get(), [one for one in (left, right) if isinstance(one, int | float)]
        if operator == "*" and len(numbers) == 1:
            budget.spend(int(max(0, numbers[0])) * budget.size(right if numbers[0] is left else left))
        elif len(numbers) < 2 or (operator == "**" and abs(right) > 64):
            raise GlassGPTError(f"it may not compute {reprlib.repr(left)} {operator} {reprlib.repr(right)}")
        return super().call_binop(context, operator, left, right)


class Charging(NodeTransformer):
    """Rewrites a template to charge each value that it makes or writes, and each turn of a loop."""

    MAKERS = (nodes.BinExpr, nodes.Concat, nodes.Call, nodes.List, nodes.Dict, nodes.Compare)

    def visit(self, node: nodes.Node, *_: Any, **__: Any) -> Any:
        if isinstance(node, nodes.CallBlock):  # its call must stay a call
            self.generic_visit(node.call)
            node.body = [self.visit(child) for child in node.body]
            node.defaults = [self.visit(child) for child in node.defaults]
            return node
        self.generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_charged(child) for child in node.nodes]
        elif isinstance(node, nodes.For):
            node.test = _charged(node.test or nodes.Const(True))
        elif isinstance(node, nodes.Block):
            raise GlassGPTError("it has a block, which a chat template has no use for")
        sliced = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        if sliced or isinstance(node, self.MAKERS) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return _charged(node)
        return node


class GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. It changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class QuietNamespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents can change after it has been measured


def _charged(node: Any) -> nodes.Filter:
    return nodes.Filter(node, "_charge", [], [], None, None, lineno=node.lineno)


@pass_context  # which also stops Jinja from working out constants as it compiles, outside any budget
def _charge(_: Any, value: Any) -> Any:
    return _budget.get().charge(value)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter or a test that is charged even where another filter calls it, as `map` does."""
    own = int(hasattr(function, "jinja_pass_arg"))  # Jinja's context comes before the template's arguments

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        budget = _budget.get()
        budget.watch_clock()  # a test such as `in` can take long, and make nothing
        result = function(*arguments[:own], *_measure(name, arguments[own:], named), **named)
        return map(budget.charge, result) if isinstance(result, Iterator) else budget.charge(result)

    return call


def _barred(name: str) -> Callable[..., NoReturn]:
    def call(*_: Any, **__: Any) -> NoReturn:
        raise GlassGPTError(f"it may not use the filter {name}")

    return call


def _measure(name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """Charge beforehand the calls whose cost is a product of their arguments' sizes. Returns the arguments to use."""
    budget = _budget.get()
    if name in ("list", "sort"):  # a string's characters become objects
        budget.spend(8 * len(arguments[0]) if isinstance(arguments[0], str) else 0)
    if name not in ("replace", "join", "indent", "tojson", "strip", "lstrip", "rstrip", "trim"):
        return arguments
    arguments = tuple(list(one) if isinstance(one, Iterator | range) else one for one in arguments)
    subject, *rest = *arguments, *(value for key, value in named.items() if not key.startswith("_"))
    # A number among the arguments is a width, or a count.
    widest = max((abs(one) if isinstance(one, int) else budget.size(one) for one in rest), default=0)
    if name == "replace" and len(arguments) > 1:
        budget.spend(str(subject).count(str(arguments[1])) * widest)
    elif name == "join":
        budget.spend(budget.size(subject) + len(subject) * widest)
    elif name == "indent":
        budget.spend((len(str(subject).splitlines()) + 1) * widest)
    else:
        budget.spend(budget.size(subject) * widest // 8)
    return arguments


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Unlike Jinja's, it leaves HTML's characters alone."""
    encoder, budget = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **layout), _budget.get()
    return "".join(map(budget.charge, encoder.iterencode(value)))


def _refuse(message: Any) -> NoReturn:
    raise Refusal(message)


def _now(format: str) -> str:
    if len(format) > 100:
        raise GlassGPTError("it asks for too long a date")
    return datetime.now().strftime(format)
