"""Check `exact` on real models against transformers in float64, over a long text, on any devices.

    python benchmarks/parity.py EleutherAI/pythia-70m gpt2 --text wiki.test.raw --devices cpu torch-cpu

A device passes if it writes the same greedy texts, and if every log-probability of every position is within 0.001 of
the reference or within twice the error of transformers' own float32. The exit status is 1 if one does not.
The reference is slow to compute, so it is kept in --references: 4 bytes for each position and vocabulary entry.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import transformers
from harness.quality import divergence
from harness.report import table

import glassgpt
from glassgpt.files import atomic

LARGEST_ERROR = 0.001
CHUNK = 500  # rows of logits that exist at a time
SHORT_PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 4, 16, 24


class Reference:
    """What transformers makes of some ids. Each result is computed when it is first needed, and kept."""

    def __init__(self, name, ids, folder):
        self.name, self.ids = name, ids
        key = hashlib.sha256(json.dumps([name, ids, transformers.__version__]).encode()).hexdigest()
        self.folder = folder / f"{Path(name).name}-{key[:16]}"
        self.folder.mkdir(parents=True, exist_ok=True)
        starts = np.linspace(0, len(ids) - PROMPT_TOKENS, SHORT_PROMPTS, dtype=int)
        self.prompts = [ids[: -NEW_TOKENS - 1], *(ids[start : start + PROMPT_TOKENS] for start in starts)]
        self.texts = self._kept("greedy.json", self._run_float64)

    def compare(self, chunks):
        """The figures of `divergence`, for the logits after every id but the last."""
        truths = np.load(self.folder / "logprobs.npy", mmap_mode="r")
        return divergence(zip(truths, (row for chunk in chunks for row in chunk), strict=True), self.ids[1:])

    @cached_property
    def float32_error(self):
        def measure():
            model = self._open(torch.float32)
            return self.compare(logits.numpy() for logits in self._read(model, None))["largest_error"]

        return self._kept("float32.json", measure)

    def _kept(self, name, compute):
        if not (path := self.folder / name).exists():
            result = json.dumps(compute())
            with atomic(path) as temporary:
                temporary.write_text(result)
        return json.loads(path.read_text())

    def _open(self, dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype).eval().requires_grad_(False)

    def _read(self, model, cache):
        for start, stop in spans(len(self.ids) - 1, CHUNK):
            output = model(torch.tensor([self.ids[start:stop]]), cache=cache, use_cache=True)
            cache = output.cache
            yield output.logits[0]

    def _run_float64(self):
        """Write the log-probabilities, which float32 holds to 4e-6, and return the greedy texts."""
        model = self._open(torch.float64)
        cache, shape = transformers.DynamicCache(config=model.config), (len(self.ids) - 1, model.config.vocab_size)
        kept = np.lib.format.open_memmap(self.folder / "logprobs.npy", "w+", np.float32, shape)
        for (start, stop), logits in zip(spans(shape[0], CHUNK), self._read(model, cache), strict=True):
            kept[start:stop] = logits.log_softmax(-1).numpy()
        kept.flush()
        long, *short = self.prompts
        cache.crop(len(long) - 1 - shape[0])
        return greedy(model, [long[-1:]], cache) + greedy(model, short, None)


def greedy(model, prompts, cache):
    """Not `generate`, which would apply the model's own penalties and end tokens."""
    ids, written = torch.tensor(prompts), []
    for _ in range(NEW_TOKENS):
        output = model(ids, cache=cache, use_cache=True)
        ids, cache = output.logits[:, -1:].argmax(-1), output.cache
        written.append(ids)
    return torch.cat(written, 1).tolist()


def spans(length, width):
    return [(start, min(start + width, length)) for start in range(0, length, width)]


def read_in_pieces(lm, ids, width):
    """The logits after each id, `width` rows at a time. Each piece goes on from the cache that the last one left."""
    lm.forget()
    return (lm.scheduler.logits(ids[:stop], stop - start) for start, stop in spans(len(ids), width))


def check(name, device, options):
    """One line of the table, and whether it passed."""
    lm = glassgpt.load(name, device=device, drafts=False)
    length = min(options.tokens, lm.context)
    ids = lm.encode(options.text.read_text("utf-8-sig")[: 20 * length + 1000])[: length + 1]
    if len(ids) <= length:
        sys.exit(f"{options.text} has {len(ids):,} tokens, and {length + 1:,} are needed")
    reference = Reference(name, ids, options.references)
    figures = reference.compare(read_in_pieces(lm, ids[:-1], CHUNK))
    written = lm.generate_batch(reference.prompts, NEW_TOKENS, temperature=0, ignore_eos=True)
    same = sum(ours.ids == theirs for ours, theirs in zip(written, reference.texts, strict=True))
    error = figures["largest_error"]
    limit = LARGEST_ERROR if error <= LARGEST_ERROR else max(LARGEST_ERROR, 2 * reference.float32_error)
    passed = error <= limit and same == len(written)
    numbers = [f"{length:,}", f"{error:.2g}", f"{limit:.2g}", f"{figures['same']:.2%}", f"{same} of {len(written)}"]
    return [name, device, *numbers, "passed" if passed else "**failed**"], passed


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="hub ids or folders")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--devices", nargs="+", default=["cpu", "torch-cpu"])
    parser.add_argument("--tokens", type=int, default=4000, help="or the model's context, if that is less")
    parser.add_argument("--references", type=Path, default=Path(tempfile.gettempdir(), "glassgpt-parity"))
    options = parser.parse_args(arguments)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for name in options.models:
        for device in options.devices:
            results.append(check(name, device, options))
            print(*results[-1][0], file=sys.stderr, flush=True)
    header = ["Model", "Device", "Tokens", "Largest error", "Limit", "Same top token", "Same greedy text", "Result"]
    print(table(header, [line for line, _ in results]))
    return int(not all(passed for _, passed in results))


if __name__ == "__main__":
    sys.exit(main())
