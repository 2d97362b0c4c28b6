"""How fast a classifier labels texts, against transformers with batches sorted by length.

    python benchmarks/classify.py CLASSIFIER_FOLDER texts.csv [--texts 2000] [--rounds 3]

The texts are the file's rows or lines. Each side's time includes tokenising. transformers runs in float32 at its best
batch size, and the sides take turns, so that a change in the machine's speed falls on all of them.
"""

import argparse
import os
import time
from itertools import islice
from statistics import median

import numpy as np

import glassgpt
from glassgpt.text.inputs import Reading, read_texts
from glassgpt.threads import default_threads

BATCH_SIZES = (8, 16, 32, 64)


class Transformers:
    def __init__(self, folder, threads, context):
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        torch.set_num_threads(threads)
        self.torch, self.context, self.batch_size = torch, context, BATCH_SIZES[0]
        self.tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32).eval()
        self.model.config.pad_token_id = self.tokenizer.pad_token_id

    def __call__(self, texts):
        ids = self.tokenizer(texts, truncation=True, max_length=self.context)["input_ids"]
        order = np.argsort([len(one) for one in ids], kind="stable")
        result = np.empty((len(texts), self.model.config.num_labels), np.float32)
        with self.torch.inference_mode():
            for start in range(0, len(order), self.batch_size):
                rows = order[start : start + self.batch_size]
                batch = self.tokenizer.pad({"input_ids": [ids[i] for i in rows]}, return_tensors="pt")
                result[rows] = self.model(**batch, use_cache=False).logits.softmax(-1).numpy()
        return result

    def tune(self, texts):
        """Try each batch size on texts of about the median length, which is how sorted batches meet them."""
        middle = sorted(texts, key=len)[max(0, len(texts) // 2 - 64) :][:128]
        self(middle[:8])
        seconds = {}
        for self.batch_size in BATCH_SIZES:
            seconds[self.batch_size] = timed(self, middle)[0]
        self.batch_size = min(seconds, key=seconds.get)


def ours(lm):
    def classify(texts):
        lm.forget()
        return np.array([one.probabilities for one in lm.classify(texts)])

    return classify


def timed(function, texts):
    time.sleep(0.3)  # the other side's threads spin for a while before they sleep
    began = time.perf_counter()
    result = function(texts)
    return time.perf_counter() - began, result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("classifier")
    parser.add_argument("file")
    parser.add_argument("--field")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(options.threads)

    rows = read_texts(options.file, Reading(field=options.field), by_line=True)
    texts = [row.string for row in islice(rows, options.texts)]
    models = {name: glassgpt.load(options.classifier, name, threads=options.threads) for name in ("exact", "int8")}
    peer = Transformers(options.classifier, options.threads, models["exact"].context)
    peer.tune(texts)
    sides = {"transformers": peer} | {f"glassgpt {name}": ours(lm) for name, lm in models.items()}
    for side in sides.values():
        side(texts[:8])
    runs = [{name: timed(side, texts) for name, side in sides.items()} for _ in range(options.rounds)]

    tokens = sum(len(models["exact"].window(text)[0]) for text in texts)
    print(f"{len(texts):,} texts, {tokens:,} tokens, {options.threads} threads; peer's batch size {peer.batch_size}")
    seconds = {name: median(run[name][0] for run in runs) for name in sides}
    reference = runs[0]["transformers"][1]
    for name, (_, result) in runs[0].items():
        same = (result.argmax(1) == reference.argmax(1)).mean()
        print(
            f"{name:15} {len(texts) / seconds[name]:7.1f} texts/s  {seconds['transformers'] / seconds[name]:.2f}×  "
            f"same label {same:.2%}  largest difference in probability {np.abs(result - reference).max():.1e}"
        )


if __name__ == "__main__":
    main()
