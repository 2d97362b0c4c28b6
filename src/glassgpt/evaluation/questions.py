"""The items of the two tasks that have right answers, and how files spell them."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile

from glassgpt.evaluation.texts import read_texts
from glassgpt.files import PathLike
from glassgpt.text.reading import parse_json
from glassgpt.text.records import Record, holds_records, read_records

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

    def continuation(self, choice: str) -> str:
        """A space joins a choice to its context, unless there is white space already."""
        return f" {choice}" if self.context[-1:].strip() and choice[0].strip() else choice


def read_passages(path: PathLike, field: str | None, encoding: str) -> Iterator[Question]:
    """Each passage's last word, which is all after its last space, is the one choice."""
    for text in read_texts(path, field, field is None and not holds_records(path), encoding):
        assert text.record
        context, space, word = "".join(text.chunks).rstrip().rpartition(" ")
        if not context.strip():
            raise text.record.error("a passage needs a last word, with a space and some text before it")
        yield Question(text.record, context, [space + word])


def read_questions(path: PathLike, encoding: str) -> Iterator[Question]:
    for record in read_records(path, encoding, (*CHOICES, *LABEL, *GOOD)):
        context_field = record.find(*CONTEXT) or CONTEXT[0]
        if good := record.find(*GOOD):
            choices, label = [record.text(good), record.text(record.find(*BAD) or BAD[0])], 0
            context = record.text(context_field, default="")
        else:
            choices = _choices(record)
            label = _label(record, choices)
            context = record.text(context_field)  # required, or one under an unknown name would be silently ignored
        if not all(choice.strip() for choice in choices):
            raise record.error("a choice is empty")
        yield Question(record, context, choices, label)


def _choices(record: Record) -> list[str]:
    if name := record.find(*CHOICES):
        choices = record.value(name)
        if isinstance(choices, str):  # a table's cell
            choices = parse_json(choices, record.error(f"the list {name!r}"))
    else:
        names = takewhile(bool, (record.find(f"choice{i}", f"choice_{i}") for i in count(1)))
        choices = [record.text(str(name), default="") for name in names]
        if not choices or record.find("choice0", "choice_0"):
            wanted = "choices, or choice1, choice2..., or good and bad"
            raise record.error(f"the fields must include {wanted}, but are {record.listing}")
        while choices and not choices[-1]:  # some rows have fewer
            choices.pop()
    if not (isinstance(choices, list) and len(choices) > 1 and all(isinstance(choice, str) for choice in choices)):
        raise record.error(f"the choices must be two or more strings, not {reprlib.repr(choices)}")
    return choices


def _label(record: Record, choices: list[str]) -> int:
    """A number counts as the choices do: from 0 in a list, and from 1 in the columns choice1, choice2..."""
    label, first = record.value(record.find(*LABEL) or LABEL[0]), 0 if record.find(*CHOICES) else 1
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
