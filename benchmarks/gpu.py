"""Check and measure glassgpt on a CUDA GPU, on random weights of GPT-2's shape. It needs no network.

    python benchmarks/gpu.py --text tinyshakespeare.txt
    python benchmarks/gpu.py --parts check decode
    python benchmarks/gpu.py --device torch-cpu --tiny      # try the script itself, without a GPU

The exit status is 1 if a check fails or a part crashes. A missed speed target is only reported.
"""

import argparse
import subprocess
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from harness.quality import divergence
from harness.race import alternate
from harness.report import table

import glassgpt
from glassgpt.backend import Segment

PRECISIONS = {"exact": torch.float32, "bfloat16": torch.bfloat16}
LARGEST_ERROR, LARGEST_BFLOAT16_KL, DECODE_TARGET = 0.001, 0.01, 2
TINY = {"vocab_size": 500, "n_positions": 160, "n_embd": 32, "n_head": 2, "n_layer": 2}
PROMPT_TOKENS = 16

random = np.random.default_rng(0)


def save_random_model(folder, tiny):
    """Weights wider than an initialisation's, so that attention is uneven and a fault in the cache would show."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(**TINY if tiny else {}, initializer_range=0.05)
    # One token fewer than GPT-2 has, or glassgpt would fetch its tokenizer.
    config.update({"vocab_size": config.vocab_size - 1, "bos_token_id": None, "eos_token_id": None})
    config.activation_function = "gelu_pytorch_tanh"
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def random_ids(lm, length):
    return random.integers(lm.config.vocab_size, size=length).tolist()


def check(folder, options):
    """Every path of the back end against the CPU engine. A caller's TF32 is on, which exact must ignore."""
    reference = glassgpt.load(folder, device="cpu", drafts=False)
    context, lines = reference.config.context_length, []
    ids = random_ids(reference, context + 1)
    expected = reference.logits(ids[:-1])
    prompts = [random_ids(reference, 1 + 7 * i % 90) for i in range(70)]
    texts = [result.ids for result in reference.generate_batch(prompts, 12, temperature=0)]
    scores = reference.score(ids).logprobs[1:]

    torch.set_float32_matmul_precision("high")
    for precision in PRECISIONS:
        lm = glassgpt.load(folder, precision, options.device)
        readings = {"whole": lm.logits(ids[:-1])}
        for width in (1, 3, 50, 100):
            readings[f"{width} at a time"] = read_in_pieces(lm, ids[:-1], width)
        for way, logits in readings.items():
            figures = divergence(zip(expected, logits, strict=True), ids[1:])
            key, limit = ("largest_error", LARGEST_ERROR) if precision == "exact" else ("kl", LARGEST_BFLOAT16_KL)
            lines.append((precision, f"read {way}: {key.replace('_', ' ')}", figures[key], limit))
        if precision == "exact":
            written = [result.ids for result in lm.generate_batch(prompts, 12, temperature=0)]
            differing = sum(ours != theirs for ours, theirs in zip(written, texts, strict=True))
            lines.append((precision, f"greedy texts that differ, of {len(texts)} in a batch", differing, 0))
            error = np.abs(lm.score(ids).logprobs[1:] - scores).max()
            lines.append((precision, "score: largest error", error, LARGEST_ERROR))
    lines.append(("both", "caller's settings changed", torch.get_float32_matmul_precision() != "high", 0))

    cells = [
        [kind, what, f"{float(value):.2g}", str(limit), "passed" if value <= limit else "**failed**"]
        for kind, what, value, limit in lines
    ]
    print(table(["Precision", "Check", "Measured", "Limit", "Result"], cells), flush=True)
    return all(value <= limit for _, _, value, limit in lines)


def read_in_pieces(lm, ids, width):
    with lm.scheduler.exclusive() as slot:
        pieces = [(start, ids[start : start + width]) for start in range(0, len(ids), width)]
        segments = [Segment(slot, start, piece, len(piece)) for start, piece in pieces]
        return np.concatenate([lm.backend.forward([segment]).array() for segment in segments])


def decode(folder, options):
    """Greedy tokens a second, beside the faster of transformers' two ways at the same precision."""
    device, count, lines = options.device.removeprefix("torch-"), 8 if options.tiny else 128, []
    for precision, dtype in PRECISIONS.items():
        lm = glassgpt.load(folder, precision, options.device)
        for batch in (1, 64):
            torch.compiler.reset()
            peer = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=dtype).to(device).eval()
            runners = {
                "glassgpt": partial(lm.generate_batch, max_tokens=count, temperature=0),
                "eager": partial(generate_in_transformers, peer, count),
                # On a GPU, a static cache makes generate compile the step and replay it as a CUDA graph.
                "static": partial(generate_in_transformers, peer, count, cache_implementation="static"),
            }
            rates = {name: [] for name in runners}
            for turn in range(2 + options.rounds):
                prompts = [random_ids(lm, PROMPT_TOKENS) for _ in range(batch)]
                for name in alternate(runners, turn):
                    start = time.perf_counter()
                    runners[name](prompts)  # it ends with the ids on the host, so the device has finished
                    rates[name].append(batch * count / (time.perf_counter() - start))
            ours, *theirs = (median(values[2:]) for values in rates.values())  # two turns compile and record
            ratio = ours / max(theirs)
            verdict = "met" if ratio >= DECODE_TARGET else "**missed**"
            lines.append(
                [precision, str(batch), *(f"{rate:,.0f}" for rate in (ours, *theirs)), f"{ratio:.2f}×", verdict]
            )
            print(*lines[-1], file=sys.stderr, flush=True)
    header = ["Precision", "Sequences", "glassgpt", "transformers", "with a static cache", "Ratio"]
    print(table([*header, f"Target {DECODE_TARGET}×"], lines), flush=True)
    return True


def generate_in_transformers(model, count, prompts, **options):
    ids = torch.tensor(prompts, device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options).tolist()


def train(folder, options):
    flags = ["--device", options.device.removeprefix("torch-"), *["--tiny"] * options.tiny]
    flags += ["--text", options.text] if options.text else []
    return subprocess.run([sys.executable, Path(__file__).with_name("training_gpu.py"), *flags]).returncode == 0


PARTS = {"check": check, "decode": decode, "train": train}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=("cuda", "torch-cpu"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--text", help="a text for the character model to train on, such as tinyshakespeare")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="sizes that take seconds, and mean nothing")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU; to try the script without one, add --device torch-cpu --tiny")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    card = torch.cuda.get_device_name() if options.device == "cuda" else "No GPU"
    print(f"{card}; torch {torch.__version__}; transformers {transformers.__version__}")
    passed = []
    with TemporaryDirectory() as folder:
        save_random_model(folder, options.tiny)
        for name in options.parts:
            print(f"\n### {name}\n", flush=True)
            torch.set_float32_matmul_precision("highest")
            try:
                passed.append(PARTS[name](folder, options))
            except Exception:  # time on a GPU is dear, so the other parts still run
                traceback.print_exc()
                passed.append(False)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
