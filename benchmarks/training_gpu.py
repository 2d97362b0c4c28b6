"""Training on a GPU, against a plain compiled bfloat16 AdamW loop. It needs no network.

python benchmarks/training_gpu.py --text tinyshakespeare.txt
python benchmarks/training_gpu.py --device cpu --tiny      (only shows that the script runs)
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from training_recipe import held_out_loss, initialise, now, plain_steps, read_characters

import glassgpt
from glassgpt.nn import GPTModel, ModelConfig

PUBLISHED_LOSS = 1.47  # nanoGPT's, for its character model of Shakespeare
GPT2_VOCABULARY, PADDED_VOCABULARY = 50257, 50304
TINY = {"layers": 1, "heads": 2, "width": 16, "context": 16}


def plain_model(vocabulary, sizes, device, dropout=0.0):
    shape = vocabulary, sizes["context"], sizes["width"], sizes["heads"], sizes["layers"], dropout
    config = ModelConfig(*shape, ff_bias=False, norm_bias=False, tie_weights=True)
    return initialise(GPTModel(config), sizes["layers"]).to(device)


def write_noise(path, vocabulary, length):
    """Random characters, so that the character tokenizer has a vocabulary of just this size."""
    codes = np.concatenate([np.arange(vocabulary - 1), np.random.default_rng(0).integers(vocabulary - 1, size=length)])
    path.write_text("".join(map(chr, codes + 0x20000)), encoding="utf-8")


def train(text, folder, args, **options):
    torch.compiler.reset()
    return glassgpt.train(text, folder, tokenizer="char", device=args.device, quiet=True, overwrite=True, **options)


def throughput(args, folder):
    sizes = TINY if args.tiny else {"layers": 12, "heads": 12, "width": 768, "context": 1024}
    vocabulary, padded, batch = (70, 128, 4) if args.tiny else (GPT2_VOCABULARY, PADDED_VOCABULARY, 32)
    steps, untimed, tokens = 100, 20, batch * sizes["context"]
    write_noise(folder / "noise.txt", vocabulary, 2 * steps * tokens)

    ids = torch.randint(vocabulary, (steps * tokens,), device=args.device)
    loop = plain_steps(plain_model(padded, sizes, args.device), ids, sizes["context"], batch, steps, True, args.compile)
    times = [now() for step in loop if step in (untimed, steps)]
    plain = (steps - untimed) * tokens / (times[1] - times[0])
    torch.cuda.empty_cache()

    shape = {"steps": steps, "batch_size": batch, "eval_every": 10**9, "compile": args.compile}
    out = train(folder / "noise.txt", folder / "run", args, **sizes, **shape).out
    rows = [row for row in map(json.loads, (out / "log.jsonl").read_text().splitlines()) if "loss" in row]
    first = next((row for row in rows[:-1] if row["step"] >= untimed), {"tokens": 0, "seconds": 0})
    ours = (rows[-1]["tokens"] - first["tokens"]) / (rows[-1]["seconds"] - first["seconds"])
    uses = [row["mfu"] for row in rows if "mfu" in row and row["step"] > untimed]
    print(f"Training {sizes}, batch {batch}, tokens/s: glassgpt {ours:,.0f}, plain loop {plain:,.0f}")
    print(f"  ratio {ours / plain:.2f}, target 1: {'met' if ours >= plain else 'MISSED'}")
    print(f"  model FLOPs utilisation: {f'{np.median(uses):.0%}' if uses else 'the peak of this device is not known'}")
    if (saved := GPTModel.from_pretrained(out).cfg.vocab_size) != vocabulary:
        raise SystemExit(f"the saved model has {saved} tokens, not {vocabulary}")


def time_to_loss(args, folder):
    sizes = TINY if args.tiny else {"layers": 6, "heads": 6, "width": 384, "context": 256}
    batch, steps, every = (4, 40, 20) if args.tiny else (64, 5000, 250)
    vocabulary, ids, held_out = read_characters(args.text)
    ids, held_out, context = ids.to(args.device), held_out.to(args.device), sizes["context"]

    torch.compiler.reset()
    model = plain_model(vocabulary, sizes, args.device, dropout=0.2)
    curve, seconds, began = [], 0.0, None
    for step in plain_steps(model, ids, context, batch, steps, True, args.compile):
        if step % every == 0:  # its evaluations are not timed; its compilation is
            seconds += now() - began if step else 0
            curve.append((held_out_loss(model.eval(), held_out, context), seconds))
            model.train()
            began = now()
    best, seconds_to_best = min(curve[1:])
    print(f"Character model {sizes}: the recipe took {seconds:.1f} s; best loss {best:.3f}, at {seconds_to_best:.1f} s")
    for name, limit in (("all its time", seconds), ("its time to its best", seconds_to_best)):
        result = train(args.text, folder / "run", args, **sizes, minutes=limit / 2 / 60)
        loss = held_out_loss(GPTModel.from_pretrained(result.out).to(args.device), held_out, context)
        verdict = "met" if loss <= PUBLISHED_LOSS else "MISSED"
        print(f"  glassgpt in half of {name}, {result.seconds:.1f} s: {loss:.3f}, target {PUBLISHED_LOSS}: {verdict}")
        if abs(loss - result.loss) > 0.05 and result.held_out_tokens >= len(held_out) - 1:
            raise SystemExit(f"training reported a loss of {result.loss:.3f}, but its saved weights give {loss:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--text", help="tinyshakespeare; without it, only the speed of the 124M model is measured")
    parser.add_argument("--tiny", action="store_true", help="sizes that take seconds, and mean nothing")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU; to try the script without one, add --device cpu --tiny")
    if args.compile is None:
        args.compile = args.device == "cuda"
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name() if args.device == 'cuda' else 'No GPU'}; torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        throughput(args, Path(folder))
        if args.text:
            time_to_loss(args, Path(folder))
        else:
            print("The character model was not measured: name its text with --text")


if __name__ == "__main__":
    main()
