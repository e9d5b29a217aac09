"""`Moments`: what is gathered from all the training rows of a label that is a number."""

from __future__ import annotations

import math

import numpy as np

_DIGITS = 5


class Moments:
    """The labels' weighted mean and variance, which stay exact far from 0, and their range."""

    def __init__(self) -> None:
        self.weight = self.mean = self.squares = self.roots = 0.0
        self.lowest, self.highest = math.inf, -math.inf

    def add(self, cells: np.ndarray, weights: np.ndarray) -> None:
        if (kept := ~np.isnan(cells) & (weights > 0)).any():
            cells, weights, new = cells[kept].astype(float), weights[kept].astype(float), Moments()
            new.weight, new.mean = weights.sum(), cells[0] + np.average(cells - cells[0], weights=weights)
            new.squares, new.roots = (weights * (cells - new.mean) ** 2).sum(), (weights * np.abs(cells) ** 0.5).sum()
            new.lowest, new.highest = cells.min(), cells.max()
            self.merge(new)

    def merge(self, other: Moments) -> None:
        if other.weight:
            share, gap = other.weight / (self.weight + other.weight), other.mean - self.mean
            self.squares += other.squares + gap**2 * self.weight * share
            self.weight, self.mean, self.roots = (
                self.weight + other.weight,
                self.mean + gap * share,
                self.roots + other.roots,
            )
            self.lowest, self.highest = min(self.lowest, other.lowest), max(self.highest, other.highest)

    def standard(self) -> tuple[float, float]:
        """The mean and the deviation to standardise by. A constant gets a deviation that is small beside it."""
        deviation = rounded(math.sqrt(self.squares / (self.weight or 1)) or 1e-3 * (abs(self.mean) or 1))
        return round(float(self.mean), _DIGITS - math.floor(math.log10(deviation))), deviation


def rounded(value: float) -> float:
    """So that a fitted number does not depend on the pieces in which the rows were read."""
    return float(f"{value:.{_DIGITS}g}")
