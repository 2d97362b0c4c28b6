"""Check and measure glassgpt on a machine with a CUDA GPU and many cores. The weights are random; no network is needed.

    python benchmarks/gpu.py --text tinyshakespeare.txt
    python benchmarks/gpu.py --parts check decode --models gpt2
    python benchmarks/gpu.py --device torch-cpu --tiny      # try the script itself, without a GPU

The exit status is 1 if a check fails or a part crashes. A missed speed target is only reported.
"""

import argparse
import subprocess
import sys
import time
import traceback
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from harness.quality import divergence
from harness.race import alternate
from harness.report import table
from parity import LARGEST_ERROR, read_in_pieces

import glassgpt
from glassgpt.threads import default_threads

ROOT = Path(__file__).parents[1]
GPU_TESTS = ["tests/torch_backend/test_engine.py", "tests/training/test_gpu.py"]
PRECISIONS = {"exact": torch.float32, "bfloat16": torch.bfloat16}
LARGEST_BFLOAT16_KL = 0.01
DECODE_TARGET, GPT2_AIM, PREFILL_TARGET = 2, 2500, 6  # times transformers; tokens a second; 8 threads over 1
THREADS = (1, 2, 4, 8, 16)
PROMPT_TOKENS, WARM_UP_TURNS = 16, 2


def sizes(layers, width, heads, hidden, vocabulary, **others):
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size"
    return dict(zip(names, (layers, width, heads, hidden, vocabulary), strict=True)) | others


# The first two are timed. gpt2 has one token fewer than the real one, or glassgpt would fetch its tokenizer.
MODELS = {
    "gpt2": ("gpt2", sizes(12, 768, 12, 3072, 50256, activation_function="gelu_pytorch_tanh")),
    "SmolLM2-135M": ("llama", sizes(30, 576, 9, 1536, 49152, num_key_value_heads=3, tie_word_embeddings=True)),
    "qwen2": ("qwen2", sizes(4, 896, 14, 4864, 8000, num_key_value_heads=2)),
    "qwen3": ("qwen3", sizes(4, 1024, 16, 3072, 8000, num_key_value_heads=8, head_dim=128)),
    "gpt_neox": ("gpt_neox", sizes(4, 512, 8, 2048, 8000)),
}
TIMED = ("gpt2", "SmolLM2-135M")

random = np.random.default_rng(0)


def save_random_model(name, folder, tiny):
    """Weights wider than an initialisation's, so that attention is uneven and a fault in the cache would show."""
    family, settings = MODELS[name]
    settings = settings | {"max_position_embeddings": 160 if tiny else 1024, "initializer_range": 0.04}
    if tiny:
        settings |= sizes(2, 8 * settings["num_attention_heads"], settings["num_attention_heads"], 32, 500)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings, bos_token_id=None, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(torch.float32 if family == "gpt2" else torch.bfloat16).save_pretrained(folder / name)  # as published
    return folder / name


def random_ids(lm, length):
    return random.integers(lm.config.vocab_size, size=length).tolist()


def verdict(met):
    return "met" if met else "**missed**"


def tests(_, options):
    """The tests that are skipped without a GPU: every family, hooks, graph capture and training."""
    only_one = ["-k", "wrong_device"] if options.tiny else []
    return subprocess.run([sys.executable, "-m", "pytest", "-q", *only_one, *GPU_TESTS], cwd=ROOT).returncode == 0


def check(folders, options):
    """Every path of the back end against the CPU engine, for every family."""
    lines = [(name, *line) for name, folder in folders.items() for line in check_model(folder, options.device)]
    cells = [
        [*names, f"{float(value):.2g}", str(limit), "passed" if value <= limit else "**failed**"]
        for *names, value, limit in lines
    ]
    print(table(["Model", "Precision", "Check", "Measured", "Limit", "Result"], cells), flush=True)
    return all(value <= limit for *_, value, limit in lines)


def check_model(folder, device):
    reference = glassgpt.load(folder, device="cpu", drafts=False)
    ids = random_ids(reference, reference.context + 1)
    expected = reference.logits(ids[:-1])

    torch.set_float32_matmul_precision("high")  # a caller's TF32, which exact must ignore
    for precision in PRECISIONS:
        lm = glassgpt.load(folder, precision, device)
        key, limit = ("largest_error", LARGEST_ERROR) if precision == "exact" else ("kl", LARGEST_BFLOAT16_KL)
        for width in (1, 3, 50, 100, lm.context):
            logits = np.concatenate(list(read_in_pieces(lm, ids[:-1], width)))
            figure = divergence(zip(expected, logits, strict=True), ids[1:])[key]
            yield precision, f"read {width} at a time: {key.replace('_', ' ')}", figure, limit
        if precision == "exact":
            yield precision, "greedy tokens of a batch: largest shortfall", shortfall(lm, reference), 2 * limit
            error = np.abs(lm.score(ids).logprobs[1:] - reference.score(ids).logprobs[1:]).max()
            yield precision, "score: largest error", error, limit
    yield "both", "caller's settings changed", torch.get_float32_matmul_precision() != "high", 0


def shortfall(lm, reference):
    """How far below its best the reference rates any token of 70 greedy texts. Random weights give some near ties."""
    prompts, gaps = [random_ids(lm, 1 + 7 * i % 90) for i in range(70)], []
    for prompt, written in zip(prompts, lm.generate_batch(prompts, 12, temperature=0), strict=True):
        logits = reference.scheduler.logits(prompt + written.ids[:-1], 12)
        gaps.append(logits.max(1) - logits[range(12), written.ids])
    return np.max(gaps)


def race(runners, make_prompts, tokens, rounds):
    """Each runner's median tokens a second. They take turns on the same fresh prompts, after turns that compile."""
    rates = {name: [] for name in runners}
    for turn in range(WARM_UP_TURNS + rounds):
        prompts = make_prompts()
        for name in alternate(runners, turn):
            start = time.perf_counter()
            runners[name](prompts)  # it ends with its result on the host, so the device has finished
            rates[name].append(tokens / (time.perf_counter() - start))
    return {name: median(values[WARM_UP_TURNS:]) for name, values in rates.items()}


def prompts_of(lm, count, length):
    return lambda: [random_ids(lm, length) for _ in range(count)]


def decode(folders, options):
    """Greedy tokens a second, beside the faster of transformers' two ways at the same precision, and the CPU engine."""
    device, count, lines = options.device.removeprefix("torch-"), 8 if options.tiny else 128, []
    for name in (name for name in folders if name in TIMED):
        on_cpu = glassgpt.load(folders[name], device="cpu", drafts=False)
        for precision, dtype in PRECISIONS.items():
            lm = glassgpt.load(folders[name], precision, options.device)
            for batch in (1, 64):
                torch.compiler.reset()
                peer = transformers.AutoModelForCausalLM.from_pretrained(folders[name], dtype=dtype).to(device).eval()
                runners = {
                    "glassgpt": partial(lm.generate_batch, max_tokens=count, temperature=0),
                    "eager": partial(generate_in_transformers, peer, count),
                    # On a GPU, a static cache makes generate compile the step and replay it as a CUDA graph.
                    "static": partial(generate_in_transformers, peer, count, cache_implementation="static"),
                    "cpu": partial(on_cpu.generate_batch, max_tokens=count, temperature=0),
                }
                rates = race(runners, prompts_of(lm, batch, PROMPT_TOKENS), batch * count, options.rounds)
                ratio = rates["glassgpt"] / max(rates["eager"], rates["static"])
                result = verdict(ratio >= DECODE_TARGET)
                if (name, precision, batch) == ("gpt2", "bfloat16", 1):
                    result += f"; {GPT2_AIM:,} a second {verdict(rates['glassgpt'] >= GPT2_AIM)}"
                figures = [f"{rate:,.0f}" for rate in rates.values()]
                lines.append([name, precision, str(batch), *figures, f"{ratio:.2f}×", result])
                print(*lines[-1], file=sys.stderr, flush=True)
    engines = ["glassgpt", "transformers", "with a static cache", "CPU engine, exact, no drafts"]
    print(table(["Model", "Precision", "Sequences", *engines, "Ratio", f"Target {DECODE_TARGET}×"], lines), flush=True)
    return True


def generate_in_transformers(model, count, prompts, **options):
    ids = torch.tensor(prompts, device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options).tolist()


def threads(folders, options):
    """The CPU engine's tokens a second. Drafts are off, as random weights say nothing of how many would be kept."""
    counts, lines = [count for count in THREADS if count <= default_threads()], []
    new, long = (4, 64) if options.tiny else (64, 512)
    jobs = {"decode": (1, PROMPT_TOKENS, new), "16 at once": (16, PROMPT_TOKENS, new), "prefill": (1, long, 1)}
    for name in (name for name in folders if name in TIMED):
        models = {count: glassgpt.load(folders[name], device="cpu", threads=count, drafts=False) for count in counts}
        for job, (batch, length, written) in jobs.items():
            runners = {n: partial(lm.generate_batch, max_tokens=written, temperature=0) for n, lm in models.items()}
            tokens = length if job == "prefill" else batch * written
            rates = race(runners, prompts_of(models[1], batch, length), tokens, options.rounds)
            result = f"never slower {verdict(all(a <= b for a, b in pairwise(rates.values())))}"
            if job == "prefill" and 8 in rates:
                gain = rates[8] / rates[1]
                result += f"; {gain:.1f}× on 8 threads, {PREFILL_TARGET}× {verdict(gain >= PREFILL_TARGET)}"
            lines.append([name, job, *(f"{rates[n]:,.0f}" if n in rates else "no cores" for n in THREADS), result])
    print(table(["Model", "Job", *(f"Threads: {count}" for count in THREADS), "Targets"], lines), flush=True)
    return True


def train(_, options):
    flags = ["--device", options.device.removeprefix("torch-"), *["--tiny"] * options.tiny]
    flags += ["--text", options.text] if options.text else []
    return subprocess.run([sys.executable, Path(__file__).with_name("training_gpu.py"), *flags]).returncode == 0


PARTS = {"tests": tests, "check": check, "threads": threads, "decode": decode, "train": train}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=("cuda", "torch-cpu"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--text", help="a text for the character model to train on, such as tinyshakespeare")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="sizes that take seconds, and mean nothing")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU; to try the script without one, add --device torch-cpu --tiny")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    card = torch.cuda.get_device_name() if options.device == "cuda" else "No GPU"
    print(f"{card}; {default_threads()} cores; torch {torch.__version__}; transformers {transformers.__version__}")
    passed = []
    with TemporaryDirectory() as folder:
        folders = {name: save_random_model(name, Path(folder), options.tiny) for name in options.models}
        for name in options.parts:
            print(f"\n### {name}\n", flush=True)
            try:
                passed.append(PARTS[name](folders, options))
            except Exception:  # time on a GPU is dear, so the other parts still run
                traceback.print_exc()
                passed.append(False)
            torch.set_float32_matmul_precision("highest")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
