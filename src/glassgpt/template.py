"""How a conversation or an instruction is worded, the same in fine-tuning and in use."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from glassgpt.errors import GlassGPTError, check_choice
from glassgpt.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
Turns = list[dict[str, str]]  # messages that have been checked

ROLES = ("system", "developer", "user", "assistant")
NOTHING: tuple[Any, ...] = (None, "", [], (), {})  # as clients fill unused fields; a weight of 0 does ask for something
SHAREGPT_KEYS, SHAREGPT_ROLES = {"from": "role", "value": "content"}, {"human": "user", "gpt": "assistant"}
MAX_MESSAGES = 10_000
MARK = "0451"  # a sample message's text, which no template holds or changes
EXAMPLE = '[{"role": "user", "content": "Hello"}]'

# The answer follows the last line at once, and ends with end-of-text.
DEFAULT_TEMPLATE: dict[str, str] = {
    "instruction": "### Instruction:\n{instruction}\n\n### Response:\n",
    "instruction_with_input": "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
}
# For models tuned on prompts and completions, which are used as they are.
PLAIN_TEMPLATE: dict[str, str] = {"instruction": "{instruction}", "instruction_with_input": "{instruction}\n\n{input}"}

# System text comes first, and a run of user messages is one instruction. The capitals are filled in by `_as_jinja`.
_INSTRUCTIONS_IN_JINJA = r"""{{- BEGINNING -}}
{%- for message in messages -%}
    {%- if message.role == "system" and message.content -%}{{ message.content + "\n\n" }}{%- endif -%}
{%- endfor -%}
{%- set asked = namespace(text="") -%}
{%- for message in messages if message.role != "system" -%}
    {%- if message.role == "assistant" -%}
        {{ message.content + (eos_token if loop.last else BETWEEN) }}
    {%- elif not loop.last and loop.nextitem.role == "user" -%}
        {%- set asked.text = asked.text + message.content + "\n\n" -%}
    {%- else -%}
        {{ INSTRUCTION }}
        {%- set asked.text = "" -%}
    {%- endif -%}
{%- endfor -%}"""


def apply_template(template: Mapping[str, str], instruction: str, input: str = "") -> str:
    """The prompt for an instruction and its optional input."""
    wording = _wording(template, "instruction_with_input" if input.strip() else "instruction")
    # Not str.format: a template comes with a model, and must not reach into Python objects.
    values = {"{instruction}": instruction, "{input}": input}
    return re.sub(r"\{instruction\}|\{input\}", lambda match: values[match[0]], wording)


def chat_source(chat_template: str | None, template: Mapping[str, str] | None, tokenizer: Tokenizer) -> str | None:
    """A checkpoint's chat template: its own or, if it was tuned on instructions, their wording in Jinja."""
    if chat_template is not None or template is None:
        return chat_template
    return _as_jinja(template, tokenizer, r'"\n\n"')  # such a model has never seen text after an end token


def default_source(tokenizer: Tokenizer) -> str:
    """The chat template for a model that is tuned on conversations and has none. It needs no new tokens."""
    return _as_jinja(DEFAULT_TEMPLATE, tokenizer, r'eos_token + "\n\n"')


def _wording(template: Mapping[str, str], key: str) -> str:
    wording = template.get(key) if isinstance(template, Mapping) else None
    if not isinstance(wording, str) or "{instruction}" not in wording:
        raise GlassGPTError(f"the model's template needs an entry {key!r} that holds {{instruction}}")
    return wording


def _as_jinja(template: Mapping[str, str], tokenizer: Tokenizer, between: str) -> str:
    parts = [part.replace("{input}", "") for part in _wording(template, "instruction").split("{instruction}")]
    beginning = "".join(map(tokenizer.token_text, tokenizer.bos_ids))
    beginning, *parts = (json.dumps(text, ensure_ascii=False) for text in (beginning, *parts))
    code = {"BEGINNING": beginning, "BETWEEN": between, "INSTRUCTION": " + asked.text + message.content + ".join(parts)}
    return re.sub("|".join(code), lambda match: code[match[0]], _INSTRUCTIONS_IN_JINJA)


def is_chat(prompt: Any) -> bool:
    """Whether a prompt is messages, as against a string or ids."""
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


def respell_message(message: Any) -> Any:
    """A data set's message in OpenAI's spelling, from any case of that or of ShareGPT's. It is not checked yet."""
    if not isinstance(message, Mapping):
        return message
    fields = {SHAREGPT_KEYS.get(key.lower(), key.lower()): value for key, value in message.items()}
    if isinstance(role := fields.get("role"), str):
        role = role.strip().lower()
        fields["role"] = SHAREGPT_ROLES.get(role, role)
    return fields if len(fields) == len(message) else message  # else it has a key in two spellings


def check_messages(messages: Any) -> Turns:
    """Messages as OpenAI's API has them, reduced to a role and a text each."""
    if not is_chat(messages):
        raise GlassGPTError(f"messages must be a list such as {EXAMPLE}, not {reprlib.repr(messages)}")
    if len(messages) > MAX_MESSAGES:
        raise GlassGPTError(f"a conversation may have {MAX_MESSAGES:,} messages, not {len(messages):,}")
    return [_check_message(message, f"message {number}") for number, message in enumerate(messages, 1)]


def _check_message(message: Any, where: str) -> dict[str, str]:
    if not (isinstance(message, Mapping) and "role" in message and "content" in message):
        raise GlassGPTError(f"{where} must have a role and a content, not {reprlib.repr(message)}")
    if unused := [key for key in message if key not in ("role", "content") and message[key] not in NOTHING]:
        raise GlassGPTError(f"{where} has {reprlib.repr(unused[0])}; only its role and content can be used")
    role, content = message["role"], message["content"]
    check_choice(f"the role of {where}", role, ROLES)
    if isinstance(content, list | tuple) and all(isinstance(one, Mapping) for one in content):
        texts = [part.get("text") if part.get("type") == "text" else None for part in content]
    else:
        texts = [content]
    if not all(isinstance(text, str) for text in texts):
        raise GlassGPTError(f"the content of {where} must be text, not {reprlib.repr(content)}")
    return {"role": "system" if role == "developer" else role, "content": "\n".join(texts)}  # type: ignore[arg-type]


class ChatTemplate:
    """A Jinja template and the tokenizer that it belongs to. Special tokens typed in a message stay text."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        from glassgpt.sandbox import Template  # importing Jinja takes 40 ms

        self.source, self.tokenizer = source, tokenizer
        self._template = Template(source)
        ends = {"eos_token": "".join(map(tokenizer.token_text, tokenizer.eos_ids[:1]))}
        self._variables = ends | tokenizer.named | {"tools": None, "documents": None}

    def render(self, messages: Messages) -> str:
        """The text that the model continues with its reply."""
        return self.tokenizer.unescape(self.render_escaped(messages))

    def render_escaped(self, messages: Messages) -> str:
        """The same, with the special tokens of its messages marked as text for the tokenizer."""
        turns = self._escaped(messages)
        if [turn["role"] for turn in turns if turn["role"] != "system"][-1:] != ["user"]:
            raise GlassGPTError("the conversation must end with a message from the user")
        if turns[-1]["role"] == "system" and turns[-1]["content"] and not self._shows_last_system:
            raise GlassGPTError("the chat template leaves out a system message that comes last; put it first")
        return self._run(turns, reply_follows=True)

    def encode_turns(self, messages: Messages) -> tuple[list[int], list[bool]]:
        """A conversation's ids up to the end of its last reply, and which are of a reply or its end token."""
        turns = self._escaped(messages)
        replies = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
        if not replies or replies[0] == 0:
            raise GlassGPTError("a conversation to learn from needs an assistant's message, and another before it")
        text, end = self._run(turns[: replies[-1] + 1], reply_follows=False), self.tokenizer.token_text(self.end_id)
        ids, mask, done = list[int](), list[bool](), 0
        for i in replies:
            prompt = self._run(turns[:i], reply_follows=True)
            start, stop = len(prompt), text.find(end, len(prompt)) + len(end)
            if not (text.startswith(prompt) and done <= start <= stop - len(end)):
                raise GlassGPTError(
                    f"the chat template does not word message {i + 1} as a prompt, a reply and {end}; "
                    "train on one reply a row"
                )
            # Apart, as in use: the model's first token cannot merge with the prompt's last.
            for piece, learned in (text[done:start], False), (text[start:stop], True):
                new = self.tokenizer.encode(piece, escaped=True, follows=bool(ids))
                ids += new
                mask += [learned] * len(new)
            done = stop
        return ids, mask

    @cached_property
    def end_id(self) -> int:
        """The token that closes a reply: the first special one after it."""
        added = self.tokenizer.inner.get_added_tokens_decoder()
        for token in self.tokenizer.encode(self._after("user", "assistant")):
            if token in self.tokenizer.eos_ids or (token in added and added[token].special):
                return token
        raise GlassGPTError("the chat template closes a reply with no end token, so the model could not learn to stop")

    def has_worded(self, prompt: str) -> bool:
        """Whether a string already holds what the template puts before a reply."""
        return self._before_reply in prompt

    @cached_property
    def _before_reply(self) -> str:
        return self._after("user").strip()

    @cached_property
    def _shows_system(self) -> bool:
        return MARK in self._run([{"role": "system", "content": MARK}, {"role": "user", "content": "a"}], True)

    @cached_property
    def _shows_last_system(self) -> bool:
        return MARK in self._run([{"role": "user", "content": "a"}, {"role": "system", "content": MARK}], True)

    def _after(self, *roles: str) -> str:
        """What follows the last message of a sample conversation."""
        turns = [{"role": role, "content": MARK} for role in roles]
        return self._run(turns, reply_follows=roles[-1] == "user").rpartition(MARK)[2]

    def _escaped(self, messages: Messages) -> Turns:
        turns = check_messages(messages)
        if any(turn["role"] == "system" and turn["content"] for turn in turns) and not self._shows_system:
            raise GlassGPTError("the chat template leaves system messages out; put that text in the user's message")
        return [turn | {"content": self.tokenizer.escape(turn["content"])} for turn in turns]

    def _run(self, turns: Turns, reply_follows: bool) -> str:
        return self._template.render(**self._variables, messages=turns, add_generation_prompt=reply_follows)
