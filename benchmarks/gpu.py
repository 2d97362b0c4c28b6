"""Check and measure glassgpt on a machine with a CUDA GPU and many cores. The weights are random; no network is needed.

    python benchmarks/gpu.py --text tinyshakespeare.txt
    python benchmarks/gpu.py --parts check decode --models gpt2
    python benchmarks/gpu.py --device torch-cpu --tiny      # try the script itself, without a GPU

The exit status is 1 if a check fails or a part crashes. A missed speed target is only reported.
"""

import argparse
import subprocess
import sys
import traceback
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import gpu_decoding
import numpy as np
import torch
import transformers
from gpu_decoding import PRECISIONS, PROMPT_TOKENS, prompts_of, race, random_ids, verdict
from harness.quality import divergence
from harness.race import run_command
from harness.report import table
from parity import LARGEST_ERROR, read_in_pieces

import glassgpt
from glassgpt.threads import default_threads

ROOT = Path(__file__).parents[1]
GPU_TESTS = [f"tests/torch_backend/test_{name}.py" for name in ("engine", "fused", "drawing")]
GPU_TESTS += ["tests/training/test_gpu.py"]
LARGEST_BFLOAT16_KL = 0.01
PREFILL_TARGET = 6  # 8 threads over 1
THREADS = (1, 2, 4, 8, 16)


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


def decode(folders, options):
    return gpu_decoding.decode({name: folder for name, folder in folders.items() if name in TIMED}, options)


def threads(folders, options):
    """The CPU engine's tokens a second. Drafts are off, as random weights say nothing of how many would be kept."""
    counts, lines = [count for count in THREADS if count <= default_threads()], []
    new, long = (4, 64) if options.tiny else (32, 512)
    jobs = {"decode": (1, PROMPT_TOKENS, new), "16 at once": (16, PROMPT_TOKENS, new), "prefill": (1, long, 1)}
    for name in (name for name in folders if name in TIMED):
        models = {count: glassgpt.load(folders[name], device="cpu", threads=count, drafts=False) for count in counts}
        for job, (batch, length, written) in jobs.items():
            runners = {n: partial(lm.generate_batch, max_tokens=written, temperature=0) for n, lm in models.items()}
            tokens = length if job == "prefill" else batch * written
            rates = race(runners, prompts_of(models[1], batch, length), tokens, options.rounds, untimed=1)
            result = f"never slower {verdict(all(a <= b for a, b in pairwise(rates.values())))}"
            if job == "prefill" and 8 in rates:
                gain = rates[8] / rates[1]
                result += f"; {gain:.1f}× on 8 threads, {PREFILL_TARGET}× {verdict(gain >= PREFILL_TARGET)}"
            lines.append([name, job, *(f"{rates[n]:,.0f}" if n in rates else "no cores" for n in THREADS), result])
    print(table(["Model", "Job", *(f"Threads: {count}" for count in THREADS), "Targets"], lines), flush=True)
    return True


def devices(folders, options):
    """What `device="auto"` goes by: milliseconds for each job with `exact`, on all the cores and on the GPU."""
    lines, long = [], 64 if options.tiny else 512
    jobs = {
        "write 64": (PROMPT_TOKENS, lambda lm, ids: lm.generate(ids, 64)),
        "prefill": (long, lambda lm, ids: lm.generate(ids, 1)),
        "score": (long, lambda lm, ids: lm.score(ids)),
        "predict": (PROMPT_TOKENS, lambda lm, ids: lm.predict(ids)),
        "patch": (PROMPT_TOKENS, lambda lm, ids: lm.patch(ids[::-1], ids, 1, layers=range(2))),
    }
    for name, folder in folders.items():
        models = {device: glassgpt.load(folder, device=device, drafts=False) for device in ("cpu", options.device)}
        lines.append([name, f"{models['cpu'].config.parameter_count / 1e6:.0f}M"])
        for length, job in jobs.values():
            runners = {device: partial(job, lm) for device, lm in models.items()}
            rates = race(runners, partial(random_ids, models["cpu"], length), 1, options.rounds)
            lines[-1].append(" / ".join(f"{1000 / rate:.1f}" for rate in rates.values()))
    print(table(["Model", "Parameters", *jobs], lines), flush=True)
    name, folder = next(iter(folders.items()))
    for device in models:
        script = f"import glassgpt; glassgpt.load({str(folder)!r}, device={device!r}, drafts=False).generate([1], 64)"
        seconds = run_command([sys.executable, "-c", script])
        print(f"A new process writes 64 tokens of {name} on {device} in {seconds:.1f} s", flush=True)
    return True


def train(_, options):
    flags = ["--device", options.device.removeprefix("torch-"), *["--tiny"] * options.tiny]
    flags += ["--text", options.text] if options.text else []
    return subprocess.run([sys.executable, Path(__file__).with_name("training_gpu.py"), *flags]).returncode == 0


PARTS = {"tests": tests, "check": check, "threads": threads, "decode": decode, "devices": devices, "train": train}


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
