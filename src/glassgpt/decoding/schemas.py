"""From a JSON schema or a regular expression to a grammar in llguidance's notation."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from glassgpt.errors import GlassGPTError
from glassgpt.tokenizer import check_unicode

MAX_CHARACTERS = 200_000  # of a regex, or of a schema as JSON
MAX_DEPTH = 64  # of a schema's objects and lists
MAX_VALUES, MAX_KEYS = 10_000, 2_000  # in all, and in one object; compiling takes time as their square

# One layout, that of json.dumps. It is then forced, and a model cannot fill its answer with white space.
LAYOUT: Any = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ", ", "key_separator": ": "}
STRICT: Any = {"lenient": False, "coerce_one_of": False}  # a keyword is either enforced or refused


def write_grammar(schema: Any, regex: Any) -> str:
    from llguidance import LLMatcher

    if schema is not None and regex is not None:
        raise GlassGPTError("give `schema` or `regex`, not both")
    if regex is None:
        return LLMatcher.grammar_from_json_schema(_read_schema(schema), overrides=LAYOUT | STRICT)
    if not isinstance(regex, str):
        raise GlassGPTError(f"`regex` must be a string, not {type(regex).__name__}")
    return LLMatcher.grammar_from_regex(_check_text("regex", regex))


def _read_schema(schema: Any) -> str:
    """A dict, a pydantic class or JSON, as checked JSON."""
    try:
        if isinstance(schema, str):
            schema = json.loads(_check_text("schema", schema))
        elif isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, Mapping):
            raise GlassGPTError('`schema` must be a JSON schema, such as {"type": "object"}, or a pydantic class')
        text = _check_text("schema", json.dumps(dict(schema), allow_nan=False, ensure_ascii=False))
    except GlassGPTError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise GlassGPTError(f"`schema` is not valid JSON: {str(error).splitlines()[0]}") from None
    plain = json.loads(text)
    _check_size(plain)
    if not _can_end(plain):
        raise GlassGPTError("`schema` requires a value inside itself, without end; make the inner one optional")
    return text


def _check_text(name: str, text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise GlassGPTError(f"`{name}` may have {MAX_CHARACTERS:,} characters, not {len(text):,}")
    return check_unicode(text, f"`{name}`")


def _check_size(schema: dict[str, Any]) -> None:
    level, values = [schema], 0
    for _ in range(MAX_DEPTH):
        if any(isinstance(value, dict) and len(value) > MAX_KEYS for value in level):
            raise GlassGPTError(f"an object in `schema` may have {MAX_KEYS:,} keys")
        level = [inner for value in level for inner in _inside(value)]
        values += len(level)
    if any(isinstance(value, dict | list) for value in level):
        raise GlassGPTError(f"`schema` may be nested {MAX_DEPTH} levels deep; move its inner parts to $defs")
    if values > MAX_VALUES:
        raise GlassGPTError(f"`schema` may hold {MAX_VALUES:,} values, not {values:,}")


def _inside(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, list):
        yield from value


def _can_end(root: dict[str, Any]) -> bool:
    """Whether some finite value fits, as far as recursion goes. llguidance finds the other impossible schemas."""
    finite: set[str] = set()  # references that are known to have a finite value
    blocked: dict[str, set[str]] = {}  # for each of the others, the references that wait on it
    pending = ["#"]

    def ends(schema: Any, owner: str) -> bool:
        if not isinstance(schema, dict):
            return True
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in finite:
            if reference not in blocked:
                pending.append(reference)
            blocked.setdefault(reference, set()).add(owner)
            return False
        choices = [*_inside(schema.get("anyOf")), *_inside(schema.get("oneOf"))]
        # Lists, so that every reference is met in one pass.
        needed = [ends(part, owner) for part in _needed_parts(schema)]
        chosen = [ends(choice, owner) for choice in choices]
        return all(needed) and (any(chosen) or not chosen)

    while pending and "#" not in finite:
        reference = pending.pop(0)
        if reference not in finite and ends(_resolve(root, reference), reference):
            finite.add(reference)
            pending += blocked.get(reference, set()).difference(pending)
    return "#" in finite


def _needed_parts(schema: dict[str, Any]) -> Iterator[Any]:
    """The schemas that every value of this one must use."""
    yield from _inside(schema.get("allOf"))
    properties = schema.get("properties")
    if schema.get("type") == "object" and isinstance(properties, dict):
        yield from (properties.get(name) for name in _inside(schema.get("required")) if isinstance(name, str))
    if schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
        yield schema.get("items")


def _resolve(root: Any, reference: str) -> Any:
    """What a reference such as #/$defs/Node points to. None for any other kind, which is left to llguidance."""
    start, *names = unquote(reference).split("/")
    found = root if start == "#" else None
    for name in names:
        found = found.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found
