"""Time every feature through Python, the command line and HTTP, on a small input and on one ten times as large.

    python benchmarks/features.py --text wiki.test.raw [--models tiny gpt2] [--features score patch]

It prints Python's time, how that grows with the input, and what each interface adds to it. A command's time runs from
its start to its exit. Every round draws new passages from the text, and gives the same ones to all three. A time is the
best of up to five rounds, or of one if that takes over half a second. `tiny` has random weights and next to no
arithmetic, so it shows the cost of everything around the model.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import numpy as np
from servers import call, glassgpt_server, message
from tokenizers import ByteLevelBPETokenizer

import glassgpt
from glassgpt import evaluation
from glassgpt.checkpoint import Checkpoint, gguf, hf
from glassgpt.checkpoint.tensor import Tensor
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

MODELS = ["tiny", "gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"]
TINY = glassgpt.ModelConfig(vocab_size=2000, context_length=1024, emb_dim=64, n_heads=4, n_layers=2, tie_weights=True)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}assistant:"
TINY_TEXTS = 20  # times as many texts as the other models get
TEXT_WORDS = 8
ROUNDS, ENOUGH_SECONDS = 5, 0.5

SAMPLING = {"temperature": 0.8, "top_k": 50, "seed": 1}
STEERING, HEAD_OFF = glassgpt.Edit("residual", 1, add=0.1), glassgpt.Edit("heads", 0, head=1, set=0)
REGEX = "( [a-z]{2,8}){500}"
CONTEXT, SOURCE, TARGET = "It was", " and. it is", " and, it is"


@dataclass
class Case:
    """A model, the ways to reach it, and one input: `n` words, texts, new tokens or layers."""

    name: str
    lm: glassgpt.Model
    classifier: glassgpt.Model
    port: int
    folder: Path
    n: int = 0
    text: str = ""
    texts: tuple[str, ...] = ()

    def draw(self, words, n, unit, seed):
        def passage(length):
            start = places.randrange(len(words) - length)
            return " ".join(words[start : start + length])

        places = random.Random(seed)
        texts = tuple(passage(TEXT_WORDS) for _ in range(n if unit == "texts" else 0))
        return replace(self, n=n, text=passage(n if unit == "words" else TEXT_WORDS), texts=texts)

    def run(self, *arguments, stdin="", **flags):
        flags = [(f"--{name.replace('_', '-')}", value) for name, value in flags.items()]
        words = [*arguments, *(flag if value is True else f"{flag}={value}" for flag, value in flags)]
        command = [sys.executable, "-m", "glassgpt", *map(str, words)]
        done = subprocess.run(command, input=stdin.encode(), capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode())

    def cli(self, *arguments, **flags):
        self.run(*arguments, **{"model": self.name, "stdin": self.text} | flags)

    def post(self, path, **body):
        reply = asyncio.run(call(self.port, message(path, body)))
        if reply.status != 200:
            raise RuntimeError(reply.data[-500:])
        return reply.body

    def complete(self, prompt, **body):
        self.post("/v1/completions", prompt=prompt, **body)

    def echo(self, prompt):
        """Scoring, as lm-evaluation-harness asks for it."""
        self.complete(prompt, max_tokens=0, echo=True, logprobs=1)

    def explorer(self, route, **body):
        return json.loads(self.post(f"/explorer/{route}", **{"text": self.text} | body))

    def file(self, rows):
        path = self.folder / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def rows(self, field="text"):
        return self.file({field: text} for text in self.texts)

    def questions(self):
        rows = (text.split() for text in self.texts)
        return self.file({"context": " ".join(words[:-3]), "choices": words[-3:], "label": 0} for words in rows)

    def writing(self, tokens=None):
        """Settings that write exactly this many tokens, or `n`."""
        return SAMPLING | {"max_tokens": tokens or self.n, "ignore_eos": True}

    def fitting(self):
        """The same for a schema or a regex, which rule out `ignore_eos`."""
        return SAMPLING | {"max_tokens": self.n}

    def messages(self):
        return [{"role": "user", "content": self.text}]

    def schema(self):
        """Too long to be finished, like REGEX, so that all `n` tokens are written."""
        return {"type": "array", "items": {"type": "string", "maxLength": 20}, "minItems": self.n}


def explorer_patch(c):
    """The page asks for a few layers at a time."""
    body, done = {"text": c.text + TARGET, "source": c.text + SOURCE, "answer": "a"}, 0
    while done < c.lm.config.n_layers:
        done += len(c.explorer("patch", **body, first_layer=done)["changes"])


def ablate(c):
    """What the explorer shows: the prediction with a head off, and with it on."""
    return c.lm.predict(c.text, edits=HEAD_OFF), c.lm.predict(c.text)


def inspect(c):
    """What the explorer shows: the attention, and the logit lens at the last token."""
    seen = c.lm.inspect(c.text)
    return seen.attention, seen.lens_of(seen.hidden_states[:, -1])


class Feature(NamedTuple):
    small: int
    unit: str
    python: Callable
    cli: Callable | None = None
    http: Callable | None = None


FEATURES = {
    "predict": Feature(
        23,
        "words",
        lambda c: c.lm.predict(c.text),
        lambda c: c.cli("predict", "-"),
        lambda c: c.complete(c.text, max_tokens=1, logprobs=10),
    ),
    "choices": Feature(
        3,
        "texts",
        lambda c: c.lm.predict(c.text, choices=c.texts),
        lambda c: c.cli("predict", "-", *(f"--choice={text}" for text in c.texts)),
    ),
    "generate": Feature(
        7,
        "tokens",
        lambda c: c.lm.generate(c.text, **c.writing()),
        lambda c: c.cli("generate", json=True, **c.writing()),
        lambda c: c.complete(c.text, **c.writing()),
    ),
    "stream": Feature(
        7,
        "tokens",
        lambda c: list(c.lm.stream(c.text, **c.writing())),
        lambda c: c.cli("generate", **c.writing()),
        lambda c: c.complete(c.text, stream=True, **c.writing()),
    ),
    "batch": Feature(
        2,
        "texts",
        lambda c: c.lm.generate_batch(c.texts, **c.writing(9)),
        lambda c: c.cli("generate", file=c.rows("prompt"), **c.writing(9)),
        lambda c: c.complete(c.texts, **c.writing(9)),
    ),
    "chat": Feature(
        19,
        "words",
        lambda c: c.lm.generate(c.messages(), **c.writing(9)),
        lambda c: c.cli("chat", **c.writing(9)),
        lambda c: c.post("/v1/chat/completions", messages=c.messages(), **c.writing(9)),
    ),
    "schema": Feature(
        7,
        "tokens",
        lambda c: c.lm.generate(c.text, schema=c.schema(), **c.fitting()),
        lambda c: c.cli("generate", schema=c.file([c.schema()]), **c.fitting()),
        lambda c: c.complete(
            c.text, response_format={"type": "json_schema", "json_schema": {"schema": c.schema()}}, **c.fitting()
        ),
    ),
    "regex": Feature(
        7,
        "tokens",
        lambda c: c.lm.generate(c.text, regex=REGEX, **c.fitting()),
        lambda c: c.cli("generate", regex=REGEX, **c.fitting()),
        lambda c: c.complete(c.text, regex=REGEX, **c.fitting()),
    ),
    "score": Feature(23, "words", lambda c: c.lm.score(c.text), lambda c: c.cli("score"), lambda c: c.echo(c.text)),
    "score-words": Feature(
        23,
        "words",
        lambda c: c.lm.score(c.text, prompt=CONTEXT).words,
        lambda c: c.cli("score", by="word", prompt=CONTEXT),
    ),
    "score-rows": Feature(
        3,
        "texts",
        lambda c: c.lm.score_batch(c.texts),
        lambda c: c.cli("score", file=c.rows(), by="text", format="csv"),
        lambda c: c.echo(c.texts),
    ),
    "score-join": Feature(
        3,
        "texts",
        lambda c: c.lm.score_batch(c.texts),
        lambda c: c.cli(
            "score",
            file=c.file({"item": i, "word": word} for i, text in enumerate(c.texts) for word in text.split()),
            field="word",
            join="item",
            separator=" ",
        ),
    ),
    "classify": Feature(
        3,
        "texts",
        lambda c: c.classifier.classify(c.texts),
        lambda c: c.cli("classify", file=c.rows(), model=c.folder / "classifier"),
    ),
    "perplexity": Feature(
        3, "texts", lambda c: evaluation.perplexity(c.lm, c.rows()), lambda c: c.cli("eval", "perplexity", c.rows())
    ),
    "cloze": Feature(
        3, "texts", lambda c: evaluation.cloze(c.lm, c.rows()), lambda c: c.cli("eval", "cloze", c.rows())
    ),
    "choice": Feature(
        3, "texts", lambda c: evaluation.choice(c.lm, c.questions()), lambda c: c.cli("eval", "choice", c.questions())
    ),
    "inspect": Feature(13, "words", inspect, http=lambda c: c.explorer("inspect")),
    "attention": Feature(
        13,
        "words",
        lambda c: c.lm.inspect(c.text).attention_of([(1, 1)]),
        http=lambda c: c.explorer("attention", layer=1),
    ),
    "lens": Feature(3, "words", lambda c: c.lm.inspect(c.text).lens),
    "activations": Feature(3, "texts", lambda c: c.lm.activations(c.texts, "neurons", 1)),
    "attribution": Feature(
        13,
        "words",
        lambda c: c.lm.inspect(c.text).attribution("a"),
        http=lambda c: c.explorer("attribution", answer="a"),
    ),
    "ablate": Feature(13, "words", ablate, http=lambda c: c.explorer("next", off=[[0, 1]])),
    "steer": Feature(5, "tokens", lambda c: c.lm.generate(c.text, edits=STEERING, **c.writing())),
    "patch": Feature(13, "words", lambda c: c.lm.patch(c.text + SOURCE, c.text + TARGET, "a"), http=explorer_patch),
    "continue": Feature(
        13,
        "words",
        lambda c: c.lm.generate(c.text, temperature=0),
        http=lambda c: c.post("/explorer/continue", text=c.text, temperature=0),
    ),
    "tokenise": Feature(
        11_000, "words", lambda c: c.lm.encode(c.text), http=lambda c: c.post("/tokenize", prompt=c.text)
    ),
    "summary": Feature(
        9, "layers", lambda c: str(glassgpt.summarize(c.name, n_layers=c.n)), lambda c: c.cli("summary", layers=c.n)
    ),
    "convert": Feature(
        1,
        "model",
        lambda c: gguf.write(c.lm.checkpoint, c.folder / "model.gguf", "f16"),
        lambda c: c.run("convert", c.name, c.folder / "model.gguf", dtype="f16", overwrite=True),
    ),
}


def save_model(folder, config, tensors, tokenizer, template=None):
    """Whichever tensors are not given are random."""
    noise = np.random.default_rng(0)
    tensors = {
        name: tensors.get(name) or Tensor.of(noise.normal(0, 0.2, shape).astype(np.float32))
        for name, shape in config.tensor_shapes().items()
    }
    hf.write(Checkpoint(config, tensors, tokenizer, chat_template=template), folder)
    return str(folder)


def save_tiny(folder, words):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([" ".join(words)], TINY.vocab_size, special_tokens=[END_OF_TEXT], show_progress=False)
    return save_model(folder, TINY, {}, Tokenizer.from_bpe(trained.model), TEMPLATE)


def milliseconds(function, draw):
    times = []
    while len(times) < ROUNDS and sum(times) < ENOUGH_SECONDS:
        case = draw(len(times))
        began = perf_counter()
        function(case)
        times.append(perf_counter() - began)
    return 1000 * min(times)


def measure(case, words, key, scale):
    """A row of the table."""
    small, unit, python, cli, http = FEATURES[key]
    small *= scale if unit == "texts" else 1
    sizes = [small] if unit == "model" else [small, 10 * small]

    def times(function):
        if function is not cli and unit != "model":  # loads whatever a process loads once
            function(case.draw(words, small, unit, key))
        return [milliseconds(function, lambda turn, n=n: case.draw(words, n, unit, f"{key} {n} {turn}")) for n in sizes]

    own = times(python)
    added = [" → ".join(f"{ms:+,.0f}" for ms in np.subtract(times(one), own)) if one else "" for one in (cli, http)]
    growth = f"{own[1] / own[0]:.1f}×" if len(own) > 1 else ""
    return key, f"{small:,} {unit}", " → ".join(f"{ms:,.1f}" for ms in own), growth, *added


def measure_model(model, words, keys, folder):
    name = save_tiny(folder / "tiny", words) if model == "tiny" else model
    lm, classifier = glassgpt.load(name), None
    lm.warm_up()
    if "classify" in keys:
        config = replace(lm.config, labels=("no", "yes"), tie_weights=False)
        classifier = glassgpt.load(save_model(folder / "classifier", config, lm.checkpoint.tensors, lm.tokenizer))
    print(f"\n### {model}\n\n| Feature | Small input | Python, ms | Growth | CLI adds | HTTP adds |\n{'| --- ' * 6}|")
    with glassgpt_server(name) as server:
        case = Case(name, lm, classifier, server.port, folder)
        for key in keys:
            if key != "chat" or lm.chat_template:
                print(f"| {' | '.join(measure(case, words, key, TINY_TEXTS if model == 'tiny' else 1))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="of 120,000 words or more")
    parser.add_argument("--models", nargs="+", default=MODELS, help="tiny, or a model whose head is tied")
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    options = parser.parse_args()
    warnings.simplefilter("ignore", glassgpt.GlassGPTWarning)  # that chat models are given plain text
    words = options.text.read_text("utf-8-sig").split()
    for model in options.models:
        with TemporaryDirectory() as folder:
            measure_model(model, words, options.features, Path(folder))


if __name__ == "__main__":
    main()
