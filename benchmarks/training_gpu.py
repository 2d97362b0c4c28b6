"""Training on a GPU, against a plain compiled bfloat16 AdamW loop. It needs no network.

    python benchmarks/training_gpu.py --text tinyshakespeare.txt
    python benchmarks/training_gpu.py --device cpu --tiny      (only shows that the script runs)

Compilation is counted on neither side. Each side has a process of its own, and all first take two steps, at the same
time, which imports, compiles and warms up. Those seconds are shown apart. Then the sides are timed in turn.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from training_recipe import FusedModel, held_out_loss, initialise, now, plain_steps, read_characters

import glassgpt
from glassgpt.nn import GPTModel

PUBLISHED_LOSS = 1.47  # nanoGPT's, for its character model of Shakespeare
STEP_SHARE = 0.7  # of glassgpt's time is its `minutes`, which leaves room to start and to end
WARM_UP, UNTIMED, TIMED = 2, 10, 50  # steps


def sizes(layers, heads, width, context):
    return {"layers": layers, "heads": heads, "width": width, "context": context}


REAL = {
    "large": sizes(12, 12, 768, 1024), "vocabulary": 50257, "large_batch": 32,
    "small": sizes(6, 6, 384, 256), "small_batch": 64, "recipe_steps": 5000,
}  # fmt: skip
TINY = {
    "large": sizes(1, 2, 16, 16), "vocabulary": 70, "large_batch": 4,
    "small": sizes(1, 2, 16, 16), "small_batch": 4, "recipe_steps": 40,
}  # fmt: skip


def plain_model(args, vocabulary, shape, dropout=0.0):
    torch.manual_seed(0)
    return initialise(FusedModel(vocabulary, **shape, dropout=dropout), shape["layers"]).to(args.device)


def train(args, text, out, **options):
    return glassgpt.train(text, out, tokenizer="char", device=args.device, quiet=True, overwrite=True, **options)


def plain_speed(args, steps):
    """Tokens a second. The loop has the vocabulary padded to a multiple of 64, as nanoGPT does."""
    model = plain_model(args, -(-args.vocabulary // 64) * 64, args.large)
    ids, context = torch.randint(args.vocabulary, (10**6,), device=args.device), args.large["context"]
    first = min(UNTIMED, steps - 1)
    start, end = (now() for step in plain_steps(model, ids, context, args.large_batch, steps) if step in (first, steps))
    return (steps - first) * args.large_batch * context / (end - start)


def glassgpt_speed(args, steps):
    """Tokens a second, from the run's log. The text is random characters, as many kinds as the vocabulary needs."""
    noise = np.random.default_rng(0).integers(args.vocabulary - 1, size=10 * args.vocabulary)
    codes, text = np.concatenate([np.arange(args.vocabulary - 1), noise]), args.folder / "noise.txt"
    text.write_text("".join(map(chr, codes + 0x20000)), encoding="utf-8")
    options = {"steps": steps, "batch_size": args.large_batch, "dropout": 0, "eval_every": 10**9}
    out = train(args, text, args.folder / "large", **args.large, **options, compile=args.device == "cuda").out
    if (saved := glassgpt.summarize(out).config.vocab_size) != args.vocabulary:
        raise RuntimeError(f"the saved model has {saved} tokens, not {args.vocabulary}")
    *rows, last = (row for row in map(json.loads, (out / "log.jsonl").read_text().splitlines()) if "loss" in row)
    first = next((row for row in rows if row["step"] >= UNTIMED), {"tokens": 0, "seconds": 0})
    return (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])


def recipe_curve(args, steps):
    """The held-out loss at twenty points, each with the seconds so far. Only the steps are timed."""
    vocabulary, ids, held_out = read_characters(args.text)
    model, context = plain_model(args, vocabulary, args.small, dropout=0.2), args.small["context"]
    curve, seconds = [], 0.0
    for step in plain_steps(model, ids.to(args.device), context, args.small_batch, steps):
        if step == 0:
            began = now()
        elif step % (args.recipe_steps // 20) == 0:
            seconds += now() - began
            curve.append((held_out_loss(model.eval(), held_out.to(args.device), context), seconds))
            model.train()
            began = now()
    return curve


def glassgpt_loss(args, steps=None, minutes=None):
    """With the defaults. The whole call is timed, with its tokenising, evaluations, saves and sample."""
    began = now()
    result = train(args, args.text, args.folder / "small", **args.small, steps=steps, minutes=minutes)
    seconds, held_out = now() - began, read_characters(args.text)[2].to(args.device)
    loss = held_out_loss(GPTModel.from_pretrained(result.out).to(args.device), held_out, args.small["context"])
    if abs(loss - result.loss) > 0.05 and result.held_out_tokens >= len(held_out) - 1:
        raise RuntimeError(f"training reported a loss of {result.loss:.3f}, but its saved weights give {loss:.3f}")
    return loss, seconds


def verdict(met):
    return "met" if met else "MISSED"


def compare_speeds(args, run):
    plain, ours = (run(side, UNTIMED + TIMED) for side in (plain_speed, glassgpt_speed))
    print(f"{args.large}, batch {args.large_batch}, tokens/s: glassgpt {ours:,.0f}, plain loop {plain:,.0f}")
    print(f"  ratio {ours / plain:.3f}, target 1: {verdict(ours >= plain)}", flush=True)


def compare_losses(args, run):
    curve = run(recipe_curve, args.recipe_steps)
    (best, to_best), whole = min(curve), curve[-1][1]
    print(f"{args.small}: the recipe took {whole:.1f} s; its best loss was {best:.3f}, at {to_best:.1f} s")
    for name, allowed in (("its time", whole / 2), ("its time to its best", to_best / 2)):
        loss, seconds = run(glassgpt_loss, None, STEP_SHARE * allowed / 60)
        met = verdict(loss <= PUBLISHED_LOSS and seconds <= allowed)
        target = f"target {PUBLISHED_LOSS} in half of {name}, {allowed:.1f} s"
        print(f"  glassgpt: {loss:.3f} in {seconds:.1f} s; {target}: {met}", flush=True)


def warm_up(side, args):
    """Returns the seconds that it took."""
    began = time.perf_counter()
    side(args, WARM_UP)
    torch.cuda.empty_cache()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--text", help="tinyshakespeare; without it, only the speed of the 124M model is measured")
    parser.add_argument("--tiny", action="store_true", help="sizes that take seconds and mean nothing, in one process")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU; to try the script without one, add --device cpu --tiny")
    vars(args).update(TINY if args.tiny else REAL)
    print(f"{torch.cuda.get_device_name() if args.device == 'cuda' else 'No GPU'}; torch {torch.__version__}")

    sides = [plain_speed, glassgpt_speed, *([recipe_curve, glassgpt_loss] if args.text else [])]
    with ExitStack() as stack:
        args.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if args.tiny:
            workers = dict.fromkeys(sides, stack.enter_context(ThreadPoolExecutor(1)))
        else:
            process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
            workers = {side: stack.enter_context(process()) for side in sides}
        warming = {side.__name__: workers[side].submit(warm_up, side, args) for side in sides}
        print("Seconds to warm up:", ", ".join(f"{name} {done.result():.0f}" for name, done in warming.items()))

        def run(side, *budget):
            return workers[side].submit(side, args, *budget).result()

        compare_speeds(args, run)
        if args.text:
            compare_losses(args, run)
        else:
            print("The character model was not measured: name its text with --text")


if __name__ == "__main__":
    main()
