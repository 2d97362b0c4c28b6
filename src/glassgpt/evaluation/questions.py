"""The items of the two tasks that have right answers, and how files spell them."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile

from glassgpt.errors import warn
from glassgpt.text.inputs import Reading, Source, read_records, read_texts
from glassgpt.text.records import Record

CONTEXT = ("context", "ctx", "question", "prompt")
CHOICES = ("choices", "endings", "options")
LABEL = ("label", "answer", "gold")
GOOD, BAD = ("good", "sentence_good"), ("bad", "sentence_bad")


@dataclass(frozen=True)
class Question:
    record: Record
    context: str
    choices: list[str]
    label: int = 0

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """A space joins a choice to its context, unless there is white space already."""
        spaced = (f" {text}" if self.context[-1:].strip() and text[0].strip() else text for text in self.choices)
        return [move_space(self.context, text) for text in spaced]


def move_space(context: str, continuation: str) -> tuple[str, str]:
    """lm-evaluation-harness counts the white space that ends a context as part of what follows."""
    kept = context.rstrip()
    return kept, context[len(kept) :] + continuation


def read_passages(path: Source, reading: Reading) -> Iterator[Question]:
    """Each passage's last word, which is all after its last space, is the one choice."""
    for text in read_texts(path, reading, by_line=True):
        assert text.record
        context, space, word = text.string.rstrip().rpartition(" ")
        if not context.strip():
            raise text.record.error("a passage needs a last word, with a space and some text before it")
        yield Question(text.record, context, [space + word])


def read_questions(path: Source, encoding: str, read_as: str | None = None) -> Iterator[Question]:
    named, lookalike = set[str](), False
    for record in read_records(path, encoding, (*CHOICES, *LABEL, *GOOD), read_as):
        context_field = record.only(*CONTEXT, cure="put both in one field") or CONTEXT[0]
        if good := record.only(*GOOD):
            used = [good, record.only(*BAD) or BAD[0]]
            choices, label = list(map(record.trimmed, used)), 0
        else:
            used, choices = _choices(record)
            labels = [name for name in map(record.find, LABEL) if name] or [LABEL[0]]
            label, *others = {_label(record, name, choices) for name in labels}
            if others:
                raise record.error(f"the fields {' and '.join(map(repr, labels))} name different choices")
            record.value(context_field)  # required, or one under an unknown name would be ignored
            used += labels
        if not all(choice.strip() for choice in choices):
            raise record.error("a choice is empty")
        if unused := [name for name in record.unused(*CONTEXT, *used) if name not in named]:
            named.update(unused)
            warn(f"the model does not see these fields: {', '.join(map(reprlib.repr, unused))}")
        context = record.trimmed(context_field, default="")
        lookalike = lookalike or record.note_lookalike("".join([context, *choices]))
        yield Question(record, context, choices, label)


def _choices(record: Record) -> tuple[list[str], list[str]]:
    """The fields that hold the choices, and the choices."""
    if name := record.only(*CHOICES):
        names, choices = [name], record.array(name)
    else:
        names = list(map(str, takewhile(bool, (record.find(f"choice{i}", f"choice_{i}") for i in count(1)))))
        choices = [record.trimmed(name, default="") for name in names]
        if not choices or record.find("choice0", "choice_0"):
            wanted = "choices, or choice1, choice2..., or good and bad"
            raise record.error(f"the fields must include {wanted}, but are {record.listing}")
        while choices and not choices[-1]:  # some rows have fewer
            choices.pop()
    if len(choices) < 2 or not all(isinstance(choice, str) for choice in choices):
        raise record.error(f"the choices must be two or more strings, not {reprlib.repr(choices)}")
    return names, choices


def _label(record: Record, name: str, choices: list[str]) -> int:
    """A number counts as the choices do: from 0 in a list, and from 1 in the columns choice1, choice2..."""
    label = record.trimmed(name) if record.kind == "table" else record.value(name)
    first = 0 if record.find(*CHOICES) else 1
    try:
        by_number = {i for i in range(len(choices)) if i + first == float(str(label))}
    except ValueError:
        by_number = set()
    by_text = {choices.index(label)} if label in choices else set()
    if len(by_number | by_text) == 1:
        return min(by_number | by_text)
    if by_number:
        cure = "use JSONL, where a label without quotes is a number"
        raise record.error(f"the label {label!r} is one choice's number and another's text; {cure}")
    span = f"{first} to {first + len(choices) - 1}"
    raise record.error(f"the label must be a number from {span} or a choice's text, not {reprlib.repr(label)}")
