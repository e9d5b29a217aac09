"""Choosing the few fixed capacities that a job's ragged batches are padded to, from a sample of its steps.

The sample depends on the data and the seed alone. So a slice has the same capacity on any worker, and after a resume.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from jagline.loading._gather import StoreSource
from jagline.loading._plan import Plan
from jagline.loading._staging import BatchLayout, Capacities, Packing
from jagline.training._feed import Feed
from jagline.training._job import Job
from jagline.training.objects._watch import undoing_changes

MOST_LAYOUTS = 8  # torch compiles a function no more often than this
_SAMPLED_STEPS = 100
_FIRST_STEPS = 8  # if the shapes of these do not vary, the sampling ends
_MOST_CHOICES = 3
_LEAST_CAPACITY = 64


class Sample(NamedTuple):
    """One slice of a step."""

    step: int
    number: int
    rows: np.ndarray
    layout: BatchLayout


class PaddingPlan(NamedTuple):
    capacities: list[Capacities]  # the smallest first
    widths: dict[str, int]  # each Ragged's longest row. More might reach past a model's table of positions.
    examples: dict[tuple[int, BatchLayout], Sample]  # for the usual numbers of rows and padded layouts
    ends: tuple[Sample, Sample]  # from the first and the last step of the sample


def plan_padding(job: Job, feed: Feed, slices: int) -> PaddingPlan | None:
    """None if the shapes of the job's batches need no padding, or would vary even with it."""
    with undoing_changes(job.reach()):
        steps = _sampled_steps(feed, slices)
        samples = [sample for step in islice(steps, _FIRST_STEPS) for sample in step]
        if not _varying_axes(samples):
            return None
        samples += [sample for step in steps for sample in step]
    capacities = capacities_for(samples, 1 if job.is_sliced else _MOST_CHOICES)  # a graph holds a worker's slices
    keys = [(len(sample.rows), sample.layout.padded(capacities)) for sample in samples]
    usual = Counter((rows, layout) for rows, layout in keys if layout is not None).most_common(MOST_LAYOUTS)
    if sum(times for _, times in usual) < 0.75 * len(samples):
        return None
    widths: dict[str, int] = {}
    for name, longest in (each for sample in samples for each in sample.layout.longest):
        widths[name] = max(longest, widths.get(name, 0))
    examples = {key: samples[keys.index(key)] for key, _ in usual}
    return PaddingPlan(capacities, widths, examples, (samples[0], samples[-1]))


def _sampled_steps(feed: Feed, slices: int) -> Iterator[list[Sample]]:
    for step in _step_numbers(feed.plan):
        samples = []
        with suppress(Exception):  # the error shows again if training reaches this step
            for number, rows in feed.all_slices(step, slices).items():
                packing = Packing(batch := feed.batch_of(rows, step, number))
                if batch is not None and not packing.objects:
                    samples.append(Sample(step, number, rows, packing.layout))
        feed.group.status.tick()
        yield samples


def _step_numbers(plan: Plan) -> list[int]:
    """Steps from all over the first epoch, with its short last one. Shards that must be downloaded are read in turn."""
    steps = plan.steps_in(0)
    if steps <= _SAMPLED_STEPS:
        return list(range(_SAMPLED_STEPS if plan.has_even_epochs else steps))
    if isinstance(plan.source, StoreSource) and plan.source.remote is not None:
        return list(range(_SAMPLED_STEPS))
    return np.linspace(0, steps - 1, _SAMPLED_STEPS).astype(int).tolist()


def _varying_axes(samples: Sequence[Sample]) -> list[list[str]]:
    """The tensors whose length varies among slices of equal rows. Those that always have one length share an axis."""
    lengths = [sample.layout.lengths for sample in samples]
    seen: dict[tuple[str, int], set[int]] = {}
    for sample, found in zip(samples, lengths, strict=True):
        for name, length in found.items():
            seen.setdefault((name, len(sample.rows)), set()).add(length)
    axes: list[list[str]] = []
    for name in dict.fromkeys(name for (name, _), values in seen.items() if len(values) > 1):
        for axis in axes:
            if {each[name] == each[axis[0]] for each in lengths if name in each and axis[0] in each} == {True}:
                axis.append(name)
                break
        else:
            axes.append([name])
    return axes


def capacities_for(samples: Sequence[Sample], most: int) -> list[Capacities]:
    """Capacities for all samples, and before them smaller ones while a quarter of the samples fill under a third."""
    axes, lengths = _varying_axes(samples), [sample.layout.lengths for sample in samples]
    names = {name for axis in axes for name in axis}
    taken = {length for each in lengths for name, length in each.items() if name not in names}
    choices: list[Capacities] = []
    while len(choices) < most and len(lengths) >= len(samples) / 4:
        capacities: dict[str, int] = {}
        for axis in axes:
            found = [each[name] for each in lengths for name in axis if name in each] or [0]
            # For sums of many rows, this is about four deviations above the mean.
            capacity = _free_prime(math.ceil(max(found) + 0.6 * (max(found) - np.mean(found))), taken)
            capacities |= dict.fromkeys(axis, capacity)
            taken.add(capacity)
        choices.insert(0, capacities)
        lengths = [each for each in lengths if 3 * sum(each.get(name, 0) for name in names) < sum(capacities.values())]
    return choices


def _free_prime(least: int, taken: Collection[int]) -> int:
    """A prime is never the product of two other axes, such as rows and fields."""
    numbers = (number for number in count(max(least, _LEAST_CAPACITY)) if number not in taken)
    return next(number for number in numbers if all(number % factor for factor in range(2, math.isqrt(number) + 1)))
