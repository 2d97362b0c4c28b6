"""Training on a CPU, against nanoGPT's recipe and transformers' Trainer. Each run is a new process.

python benchmarks/training.py scratch tinyshakespeare.txt --speedup 6 10 --seeds 0 1 2
python benchmarks/training.py finetune the-verdict.txt
python benchmarks/training.py tokenise tinyshakespeare.txt --megabytes 100 1000
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import glassgpt

UNTIMED_STEPS = 2  # in fine-tuning, both sides first allocate their optimiser's state and prepare their kernels


def alone(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def peak_megabytes():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def show(**values):
    print(json.dumps({key: round(x, 4) if isinstance(x, float) else x for key, x in values.items()}), flush=True)


def recipe_from_scratch(text, sizes, seed, batch, steps):
    import torch
    from training_recipe import StockModel, held_out_loss, initialise, now, plain_steps, read_characters

    vocabulary, ids, held_out = read_characters(text)
    torch.manual_seed(seed)
    model = initialise(StockModel(vocabulary, **sizes), sizes["layers"])
    times = [now() for _ in plain_steps(model, ids, sizes["context"], batch, steps)]
    return {"seconds": times[-1] - times[0], "loss": held_out_loss(model, held_out, sizes["context"])}


def ours_from_scratch(text, sizes, **options):
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        result = glassgpt.train(text, out, tokenizer="char", device="cpu", quiet=True, **sizes, **options)
        whole = time.perf_counter() - began
        from training_recipe import held_out_loss, read_characters

        from glassgpt.nn import GPTModel

        loss = held_out_loss(GPTModel.from_pretrained(out), read_characters(text)[2], sizes["context"])
    return {"seconds": result.seconds, "loss": loss, "steps": result.steps, "seconds_with_start_and_end": whole}


def scratch(args):
    sizes = {name: getattr(args, name) for name in ("layers", "heads", "width", "context")}
    for seed in args.seeds:
        recipe = alone(recipe_from_scratch, args.text, sizes, seed, args.batch, args.steps)
        show(side="recipe", seed=seed, **recipe)
        for precision, speedups in ((None, args.speedup), ("float32", args.float32_speedup)):
            for speedup in speedups:
                minutes = recipe["seconds"] / speedup / 60
                ours = alone(ours_from_scratch, args.text, sizes, seed=seed, minutes=minutes, precision=precision)
                ratio, matches = recipe["seconds"] / ours["seconds"], ours["loss"] <= recipe["loss"]
                show(side="glassgpt", seed=seed, precision=precision or "default", **ours, ratio=ratio, matches=matches)


def trainer_fine_tuning(args, bf16):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(args.model)(Path(args.text).read_text("utf-8")).input_ids
    )
    rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, args.context, args.context)]
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as out:
        options = {"per_device_train_batch_size": args.batch, "dataloader_drop_last": True, "disable_tqdm": True}
        settings = transformers.TrainingArguments(out, max_steps=args.steps, bf16=bf16, use_cpu=True, **options)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
        trainer = transformers.Trainer(model, settings, train_dataset=rows, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return (times[-1] - times[UNTIMED_STEPS - 1]) / (args.steps - UNTIMED_STEPS), peak_megabytes()


def our_fine_tuning(args, **options):
    with tempfile.TemporaryDirectory() as out:
        shape = {"context": args.context, "batch_size": args.batch, "steps": args.steps}
        # Trainer's defaults do not evaluate, so neither does this until the end.
        glassgpt.train(args.text, out, from_=args.model, device="cpu", eval_every=10**9, quiet=True, **shape, **options)
        rows = map(json.loads, Path(out, "log.jsonl").read_text().splitlines())
        times = {row["step"]: row["seconds"] for row in rows if row["step"] >= UNTIMED_STEPS}
    return (times[args.steps] - times[min(times)]) / (args.steps - min(times)), peak_megabytes()


FINE_TUNERS = {
    "trainer": (trainer_fine_tuning, {"bf16": False}),
    "glassgpt": (our_fine_tuning, {}),
    "trainer-bf16": (trainer_fine_tuning, {"bf16": True}),
    "glassgpt-dropout": (our_fine_tuning, {"dropout": 0.1}),  # as in gpt2's config, which Trainer follows
    "glassgpt-lora": (our_fine_tuning, {"lora": True}),
    "glassgpt-float32": (our_fine_tuning, {"precision": "float32"}),
}


def finetune(args):
    for side in args.sides:
        function, options = FINE_TUNERS[side]
        step_seconds, megabytes = alone(function, args, **options)
        show(side=side, tokens_per_second=args.batch * args.context / step_seconds, peak_megabytes=megabytes)


def tokenise_copies(text, megabytes):
    from glassgpt.checkpoint.reading import read_tokenizer
    from glassgpt.training.corpus import Corpus
    from glassgpt.training.tokens import tokenise

    with tempfile.TemporaryDirectory() as folder:
        path, copy = Path(folder, "corpus.txt"), Path(text).read_bytes()
        with path.open("wb") as file:
            file.writelines([copy] * -(-megabytes * 10**6 // len(copy)))
        began = time.process_time()
        tokens = tokenise(Corpus([path], "utf-8"), read_tokenizer("gpt2"), Path(folder), show=True)
        return {"tokens": tokens.count, "cpu_seconds": time.process_time() - began, "peak_megabytes": peak_megabytes()}


def tokenise(args):
    for megabytes in args.megabytes:
        show(megabytes=megabytes, **alone(tokenise_copies, args.text, megabytes))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    numbers = {
        scratch: {
            "layers": 4, "heads": 4, "width": 128, "context": 64, "batch": 12, "steps": 2000,
            "seeds": [0, 1, 2], "speedup": [6, 10], "float32-speedup": [4],
        },
        finetune: {"model": "gpt2", "context": 256, "batch": 8, "steps": 6, "sides": list(FINE_TUNERS)},
        tokenise: {"megabytes": [100, 1000]},
    }  # fmt: skip
    for function, defaults in numbers.items():
        command = commands.add_parser(function.__name__, epilog=__doc__, formatter_class=parser.formatter_class)
        command.set_defaults(run=function)
        command.add_argument("text")
        for name, value in defaults.items():
            kind, count = (type(value[0]), "*") if isinstance(value, list) else (type(value), None)
            command.add_argument(f"--{name}", type=kind, nargs=count, default=value, help="default: %(default)s")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
