"""gpu.py's race against transformers. Each case has a process, so that all compile at once; they are timed in turn."""

import multiprocessing
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import product
from statistics import median

import numpy as np
import torch
import transformers
from harness.race import alternate
from harness.report import table

import glassgpt

PRECISIONS = {"exact": torch.float32, "bfloat16": torch.bfloat16}
TARGET, GPT2_AIM = 2, 2500  # times transformers; tokens a second
PROMPT_TOKENS, WARM_UP_TURNS = 16, 2
# Each setting in glassgpt's words, and in transformers'.
SAMPLINGS = {
    "greedy": ({"temperature": 0}, {"do_sample": False}),
    "default": ({}, {"do_sample": True, "temperature": 0.8, "top_k": 50}),
}

random = np.random.default_rng(0)


def random_ids(lm, length):
    return random.integers(lm.config.vocab_size, size=length).tolist()


def prompts_of(lm, count, length):
    return lambda: [random_ids(lm, length) for _ in range(count)]


def verdict(met):
    return "met" if met else "**missed**"


def race(runners, make_prompts, tokens, rounds, untimed=WARM_UP_TURNS):
    """Each runner's median tokens a second. They take turns on the same fresh prompts, after turns that compile."""
    rates = {name: [] for name in runners}
    for turn in range(untimed + rounds):
        prompts = make_prompts()
        for name in alternate(runners, turn):
            start = time.perf_counter()
            runners[name](prompts)  # it ends with its result on the host, so the device has finished
            rates[name].append(tokens / (time.perf_counter() - start))
    return {name: median(values[untimed:]) for name, values in rates.items()}


def decode(folders, options):
    """Tokens a second, beside the faster of transformers' two ways at the same precision."""
    cases = list(product(folders.items(), PRECISIONS, (1, 64)))
    if options.device == "cuda":
        spawn = multiprocessing.get_context("spawn")
        with spawn.Manager() as manager, ProcessPoolExecutor(len(cases), spawn) as pool:
            turns = manager.Barrier(len(cases)), manager.Lock()
            results = list(pool.map(partial(measure, options, *turns), cases))
    else:
        results = [measure(options, None, nullcontext(), case) for case in cases]
    engines = ["glassgpt", "transformers", "with a static cache"]
    columns = ["Model", "Precision", "Sequences", "Sampling", *engines, "Ratio", f"Target {TARGET}×"]
    print(table(columns, [line for lines in results for line in lines]), flush=True)
    return True


def measure(options, all_ready, my_turn, case):
    (name, folder), precision, batch = case
    count, races, lines = 8 if options.tiny else 128, {}, []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        lm = glassgpt.load(folder, precision, options.device)
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=PRECISIONS[precision])
        peer, prompts = peer.to(options.device.removeprefix("torch-")).eval(), prompts_of(lm, batch, PROMPT_TOKENS)
        for sampling, (ours, theirs) in SAMPLINGS.items():
            generate = partial(generate_in_transformers, peer, max_new_tokens=count, **theirs)
            # On a GPU, a static cache makes generate compile the step and replay it as a CUDA graph.
            static = partial(generate, cache_implementation="static")
            races[sampling] = {"glassgpt": partial(lm.generate_batch, max_tokens=count, **ours), "static": static}
            race(races[sampling], prompts, 1, 1)
            races[sampling]["eager"] = generate
        generate(prompts())  # attention's first call at each length is slow
    except Exception:
        traceback.print_exc()  # after some faults of the GPU, the process dies before it can report
        raise
    finally:
        if all_ready:
            all_ready.wait()
    with my_turn:
        for sampling, runners in races.items():
            eager = race({"eager": runners.pop("eager")}, prompts, batch * count, 1, 0)["eager"]  # slow, and far behind
            ours, static = race(runners, prompts, batch * count, options.rounds, 0).values()
            result = verdict(ours >= TARGET * max(eager, static))
            if (name, precision, batch) == ("gpt2", "bfloat16", 1):
                result += f"; {GPT2_AIM:,} a second {verdict(ours >= GPT2_AIM)}"
            figures = [*(f"{rate:,.0f}" for rate in (ours, eager, static)), f"{ours / max(eager, static):.2f}×"]
            lines.append([name, precision, str(batch), sampling, *figures, result])
    return lines


def generate_in_transformers(model, prompts, **options):
    ids = torch.tensor(prompts, device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()
