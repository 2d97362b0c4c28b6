"""Activation patching beside TransformerLens: the same sweeps, in one process, taking turns.

    python -m venv /tmp/lens && /tmp/lens/bin/pip install . transformer_lens==4.5.0
    /tmp/lens/bin/python benchmarks/patching.py [--model openai-community/gpt2] [--rounds 3] [--threads N]

TransformerLens holds transformers to an older release, so it needs an environment of its own. Each side's time runs
from the two prompts to the table of effects, and the two tables are compared.
"""

import argparse
import time
from functools import partial
from statistics import median

import numpy as np
import torch
from transformer_lens import TransformerBridge, patching

import glassgpt
from glassgpt.threads import default_threads

PAIRS = {
    "late difference": (
        "When Mary and John went to the store, John gave a drink to",
        "When Mary and John went to the store, Mary gave a drink to",
    ),
    # Nothing before the first difference needs patching, so this pair leaves glassgpt the least to skip.
    "first-token difference": (
        "When Mary and John went to the store, John gave a drink to",
        "After Mary and John went to the store, Mary gave a drink to",
    ),
}
SWEEPS = {"residual": patching.get_act_patch_resid_pre, "heads": patching.get_act_patch_attn_head_out_all_pos}


def ours(lm, site, source, target, answer, minus):
    return lm.patch(source, target, answer, minus, site).effects


@torch.inference_mode()
def theirs(bridge, site, source, target, answer, minus):
    _, cache = bridge.run_with_cache(torch.tensor([source]))
    sweep = SWEEPS[site]
    return sweep(
        bridge, torch.tensor([target]), cache, lambda logits: logits[0, -1, answer] - logits[0, -1, minus]
    ).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    lm = glassgpt.load(options.model, device="cpu", threads=options.threads)
    bridge = TransformerBridge.boot_transformers(options.model, device="cpu", dtype=torch.float32)
    sides = {"glassgpt": partial(ours, lm), "TransformerLens": partial(theirs, bridge)}
    answers = lm.encode(" Mary John")
    lm.patch("a b", "a c", answers[0])  # loads the kernels
    bridge(torch.tensor([answers]))

    for name in options.pairs:
        source, target = map(lm.encode, PAIRS[name])
        for site in SWEEPS:
            times, effects = {side: [] for side in sides}, {}
            for _ in range(options.rounds):
                for side, sweep in sides.items():
                    time.sleep(0.2)  # lets the other side's threads go to sleep
                    began = time.perf_counter()
                    effects[side] = sweep(site, source, target, *answers)
                    times[side].append(time.perf_counter() - began)
            own, peer = map(median, times.values())
            gap = np.abs(effects["glassgpt"] - effects["TransformerLens"]).max()
            print(
                f"{name}, {site} {effects['glassgpt'].shape}: glassgpt {own:.2f} s, TransformerLens {peer:.2f} s, "
                f"{peer / own:.1f}×; largest difference {gap:.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
