"""Fits the constants of packager/topi/cuda/cost.py to the times in a kit's results."""

import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass
from unittest import mock

import numpy as np

from gpu_kit.layers import layers
from packager.errors import PackagerError
from packager.pipeline import LoweringOptions, device_of, lower
from packager.target import resolve_target
from packager.topi.cuda import cost
from packager.topi.selection import candidates

_FACTORS = (2, 1.4, 1.15, 1.05)  # by which a constant is tried, from coarse to fine
_MOST_STEPS = 4  # with each factor
_PULL = 1e-3  # towards today's values, so that a constant that the times say nothing of stays


@dataclass(frozen=True)
class Sample:
    step: int
    template: object
    schedule: object
    cycles: float


def constants():
    return {
        name: value
        for name, value in vars(cost).items()
        if "CYCLE" in name and isinstance(value, int | float)
    }


def samples_in(results):
    timings = [c["timing"] for c in results["cases"].values() if "layers" in c.get("timing", ())]
    if not timings:
        raise PackagerError("the results have no times of layers\n  run the kit without --only")
    target = resolve_target(results["target"], precision=results["precision"])
    calls = lower(layers(results["is_small"])[0], LoweringOptions(device=device_of(target))).calls
    hertz, samples = 1e3 * results["gpu"]["clock_khz"], []
    for timing in timings:
        steps, whole = timing["steps"], statistics.median(timing["seconds"]["Packager"])
        if len(steps) != len(calls):
            raise _other_commit()
        # What the events between the steps cost, beyond a launch in a graph.
        overhead = max(sum(step["seconds"] for step in steps) - whole, 0) / len(steps)
        for number, (step, call) in enumerate(zip(steps, calls, strict=True)):
            if step["algorithm"] != "generic":
                seconds = max(step["seconds"] - overhead, step["seconds"] / 4)
                samples.append(Sample(number, *_schedule_of(step, call, target), seconds * hertz))
    return samples


def _schedule_of(step, call, target):
    for template in candidates(call.workload, target):
        for schedule in template.space() if template.algorithm == step["algorithm"] else ():
            if asdict(schedule) == step["schedule"]:
                return template, schedule
    raise _other_commit()


def _other_commit():
    return PackagerError(
        "the results are of other kernels\n  check out the commit that made the kit"
    )


def estimates(samples, values):
    with mock.patch.multiple(cost, **values):
        return np.array([each.template.cycles(each.schedule) for each in samples])


def log_errors(samples, values):
    return np.log(estimates(samples, values) / [each.cycles for each in samples])


def regret(samples, values):
    """The time of the schedule with the least estimate over the best time: a geometric mean."""
    by_step = defaultdict(list)
    for sample, estimate in zip(samples, estimates(samples, values), strict=True):
        by_step[sample.step].append((estimate, sample.cycles))
    ratios = (min(pairs)[1] / min(cycles for _, cycles in pairs) for pairs in by_step.values())
    return statistics.geometric_mean(ratios)


def fitted(samples):
    """By coordinate descent on the squared logarithms, since the model is full of maxima."""
    values = start = constants()

    def loss(tried):
        drift = sum(np.log(tried[name] / start[name]) ** 2 for name in start)
        return np.mean(log_errors(samples, tried) ** 2) + _PULL * drift

    for factor in _FACTORS:
        for _ in range(_MOST_STEPS):
            for name in start:
                tries = (values | {name: values[name] * f} for f in (1, factor, 1 / factor))
                values = min(tries, key=loss)
    return values


def report(results):
    samples, now = samples_in(results), constants()
    best = fitted(samples)
    yield f"{len(samples)} kernels on {results['gpu']['name']}, built for {results['target']}\n"
    yield "| in packager/topi/cuda/cost.py | now | fitted |\n| --- | ---: | ---: |"
    yield from (f"| {name} | {now[name]:g} | {best[name]:.4g} |" for name in now)
    errors = (np.exp(np.sqrt(np.mean(log_errors(samples, each) ** 2))) for each in (now, best))
    yield "| the factor by which an estimate is off | {:.2f} | {:.2f} |".format(*errors)
    regrets = (regret(samples, each) for each in (now, best))
    yield "| the chosen schedule's time over the best | {:.2f} | {:.2f} |".format(*regrets)
