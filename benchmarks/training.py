"""Training on a CPU, against nanoGPT's recipe and TRL's SFTTrainer. Each side is a program, timed from start to exit.

python benchmarks/training.py scratch tinyshakespeare.txt --speedup 8 --families gpt2 llama
python benchmarks/training.py chats instruction-data.json --trl-python VENV/bin/python
python benchmarks/training.py tokenise tinyshakespeare.txt --megabytes 100 1000
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
SIZES = ("layers", "heads", "width", "context")
MEGABYTE = 1e6 if sys.platform == "darwin" else 1e6 / 1024  # in the units of ru_maxrss


def program(*command, **flags):
    """Run a command. Returns its seconds and peak memory, and the JSON on its last line of output."""
    words = [*map(str, command), *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    began = time.perf_counter()
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}  # TRL reports its use
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(words)}")
    cost = {"seconds": time.perf_counter() - began, "peak_megabytes": round(usage.ru_maxrss / MEGABYTE)}
    return cost, json.loads(output.splitlines()[-1])


def glassgpt_train(data, out, **flags):
    options = "--json", "--quiet", "--overwrite", "--device=cpu"
    return program(sys.executable, "-m", "glassgpt", "train", data, *options, out=out, **flags)


def alone(function, *arguments):
    """In a new process, so that this one stays small: a child's peak memory counts its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(**values):
    print(json.dumps({key: round(x, 4) if isinstance(x, float) else x for key, x in values.items()}), flush=True)


def character_loss(folder, text, context):
    from training_recipe import held_out_loss, read_characters

    from glassgpt.nn import GPTModel

    return held_out_loss(GPTModel.from_pretrained(folder), read_characters(text)[2], context)


def scratch(args, folder):
    """glassgpt gets the recipe's sizes, and as --minutes what starting and ending leave of its share of the time."""
    sizes = {name: getattr(args, name) for name in SIZES}
    flags = sizes | {"tokenizer": "char"} | ({"precision": args.precision} if args.precision else {})
    around = None  # the seconds that are not steps, as the last run found them
    for seed in args.seeds:
        recipe_flags = sizes | {"seed": seed, "batch": args.batch, "steps": args.steps}
        theirs, recipe = program(sys.executable, HERE / "training_recipe.py", args.data, **recipe_flags)
        show(side="recipe", seed=seed, **theirs, **recipe)
        for family in args.families:
            for speedup in args.speedup:
                allowed = theirs["seconds"] / speedup
                for counts in [False, True] if around is None else [True]:
                    minutes = max(0.1, 0.98 * allowed - (around or allowed / 3)) / 60
                    ours, result = glassgpt_train(args.data, folder, **flags, seed=seed, family=family, minutes=minutes)
                    around = ours["seconds"] - result["seconds"]
                    if counts:
                        loss = alone(character_loss, folder, args.data, args.context)
                        verdict = {"ratio": theirs["seconds"] / ours["seconds"], "matches": loss <= recipe["loss"]}
                        show(side=family, seed=seed, **ours, around=around, steps=result["steps"], loss=loss, **verdict)


def chat_loss(folder, chats):
    """transformers' own loss on the replies and their end tokens, in float32, one chat at a time."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total, count = 0.0, 0
    for asked, reply in chats:
        prompt = tokenizer.apply_chat_template([asked], add_generation_prompt=True)["input_ids"]
        targets = [*tokenizer.encode(reply["content"], add_special_tokens=False), tokenizer.eos_token_id]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + targets[:-1]]), logits_to_keep=len(targets)).logits[0]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum").item()
        count += len(targets)
    return total / count


def chats(args, folder):
    """One epoch over the first nine tenths of a file of instructions, as chats. The last tenth judges both sides."""
    rows = json.loads(Path(args.data).read_text(encoding="utf-8"))[: args.rows or None]
    asked = ("\n\n".join(filter(None, [row["instruction"], row.get("input")])) for row in rows)
    pairs = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": row["output"]}]
        for question, row in zip(asked, rows, strict=True)
    ]
    cut = len(pairs) * 9 // 10
    for name, part in ("train", pairs[:cut]), ("val", pairs[cut:]):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": pair}) + "\n" for pair in part))
    data, shared = folder / "train.jsonl", {"batch_size": args.batch, "precision": args.precision}
    for side in args.sides:
        out = folder / side
        if side == "glassgpt":
            cost, _ = glassgpt_train(data, out, val=folder / "val.jsonl", epochs=1, **{"from": args.model}, **shared)
        else:
            cost, _ = program(args.trl_python, HERE / "training_trl.py", args.model, data, out, side, **shared)
        show(side=side, **cost, loss=alone(chat_loss, out, pairs[cut:]))


def tokenise_copies(text, megabytes, folder):
    from glassgpt.checkpoint.reading import read_tokenizer
    from glassgpt.training.corpus import Corpus
    from glassgpt.training.tokens import Encoder, tokenise

    path, copy = folder / "corpus.txt", Path(text).read_bytes()
    with path.open("wb") as file:
        file.writelines([copy] * -(-megabytes * 10**6 // len(copy)))
    began = time.process_time()
    tokens, _ = tokenise(Corpus([path]), Encoder(read_tokenizer("gpt2"), ""), folder, show=True)
    peak = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MEGABYTE)
    return {"tokens": tokens.count, "cpu_seconds": time.process_time() - began, "peak_megabytes": peak}


def tokenise(args, folder):
    """Time and memory for copies of a text under GPT-2's tokenizer."""
    for megabytes in args.megabytes:
        show(megabytes=megabytes, **alone(tokenise_copies, args.data, megabytes, folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    numbers = {
        scratch: {
            "layers": 4, "heads": 4, "width": 128, "context": 64, "batch": 12, "steps": 2000,
            "seeds": [0, 1, 2], "speedup": [10.0], "families": ["gpt2"], "precision": "",
        },
        chats: {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "batch": 8, "precision": "float32", "rows": 0,
            "sides": ["glassgpt", "trl-defaults", "trl-tuned"], "trl-python": sys.executable,
        },
        tokenise: {"megabytes": [100, 1000]},
    }  # fmt: skip
    for function, defaults in numbers.items():
        command = commands.add_parser(function.__name__, description=function.__doc__)
        command.set_defaults(run=function)
        command.add_argument("data")
        for name, value in defaults.items():
            kind, count = (type(value[0]), "*") if isinstance(value, list) else (type(value), None)
            command.add_argument(f"--{name}", type=kind, nargs=count, default=value, help="default: %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.run(args, Path(folder))


if __name__ == "__main__":
    main()
