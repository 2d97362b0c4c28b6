"""Means and their standard errors, from running sums."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from glassgpt.scoring.scores import exp


class Estimate(NamedTuple):
    value: float
    stderr: float  # NaN from a single sample

    def exp(self) -> "Estimate":
        """From a mean loss to a perplexity, carrying the error by the first derivative."""
        return Estimate(exp(self.value), exp(self.value) * self.stderr)


@dataclass(frozen=True)
class Result:
    counts: dict[str, int]
    metrics: dict[str, Estimate]
    settings: dict[str, int] = field(default_factory=dict)  # that the figures depend on, such as a corpus's window


class Mean:
    """Amount per unit, over independent samples that may hold several units each.

    Neighbouring tokens are far from independent, so a corpus gives one sample a window, not one a token.
    """

    def __init__(self) -> None:
        self.samples = 0
        self.amount = self.units = self.amount_squared = self.product = self.units_squared = 0.0

    def add(self, amount: float, units: float = 1) -> None:
        self.samples += 1
        self.amount += amount
        self.units += units
        self.amount_squared += amount * amount
        self.product += amount * units
        self.units_squared += units * units

    def estimate(self) -> Estimate:
        mean = self.amount / self.units if self.units else math.nan
        if self.samples < 2 or not self.units:
            return Estimate(mean, math.nan)
        residual = self.amount_squared - 2 * mean * self.product + mean * mean * self.units_squared
        return Estimate(mean, math.sqrt(max(0, residual) * self.samples / (self.samples - 1)) / self.units)
