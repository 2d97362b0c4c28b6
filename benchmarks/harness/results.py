"""A results file is one run: where and when it was made, and every sample that it took."""

import json
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import NamedTuple

from glassgpt.errors import GlassGPTError
from glassgpt.files import atomic
from harness import machine
from harness.targets import LEAST_ROUNDS


def begin(options):
    if options.results and options.results.exists():
        raise GlassGPTError(f"{options.results} exists, and a results file holds one run; name a new file")
    return {
        "model": options.model,
        "commit": commit(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "cpu": machine.describe(),
        "threads": options.threads,
        "texts": [Path(text).name for text in options.text],
        "rows": {},
    }


def commit():
    """Marked if the code that was measured differs from it."""
    import glassgpt

    def git(*arguments):
        folder = Path(glassgpt.__file__).parents[2]
        return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True).stdout.strip()

    changed = git("status", "--porcelain", "--", "src", "benchmarks", ":!benchmarks/results")
    return (git("rev-parse", "--short", "HEAD") or "unknown") + (" with changes" if changed else "")


def save(results, path):
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as temporary:
            temporary.write_text(json.dumps(results, indent=1) + "\n")


def load(path):
    results = json.loads(path.read_text())
    if "commit" not in results:
        raise GlassGPTError(f"{path} is from commit 0fb2753, whose rows differ; print it with that commit's benchmark")
    return results


class Ratio(NamedTuple):
    """Of two engines' speeds, round by round."""

    median: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, ours, theirs):
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        return cls(median(ratios), min(ratios), max(ratios), len(ratios))

    def __str__(self):
        return f"{self.median:.2f}× ({self.low:.2f}–{self.high:.2f}, {self.rounds} rounds)"

    def verdict(self, target):
        return verdict(self.median >= target) if self.rounds >= LEAST_ROUNDS else "too few rounds"


def verdict(met):
    return "met" if met else "**missed**"
