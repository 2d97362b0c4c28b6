"""A tiny chat model, and conversations for it."""

from dataclasses import replace

from support import tiny_model

from glassgpt.checkpoint import hf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + '!?' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a!?{% endif %}"
)


def conversation(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def worded(*texts, system=None):
    """What TEMPLATE makes of `conversation`."""
    return "".join(f"{m['role'][0]}!?{m['content']}<|endoftext|>" for m in conversation(*texts, system=system)) + "a!?"


def save_chat_model(folder, template=TEMPLATE):
    hf.write(replace(tiny_model().checkpoint, chat_template=template), folder)
    return str(folder)
