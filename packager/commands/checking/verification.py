"""Checks a bundle against its model, and says where they differ."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from packager.commands.checking.checker import Checker, Mismatch, Sample, Verdict
from packager.commands.checking.comparison import Difference
from packager.commands.checking.distances import MAX_DISTANCE
from packager.commands.checking.divergence import Divergence, first_divergence
from packager.commands.checking.origin import changed_files
from packager.commands.checking.reference import import_onnxruntime
from packager.commands.checking.samples import (
    demands_by_size,
    earlier_sample,
    pixel_sample,
    random_samples,
    uniform_demands,
    usual_count,
)
from packager.commands.checking.trial_sizes import Trial, trials
from packager.commands.console.flags import Sizes
from packager.commands.console.terminal import plural, print_json, print_table, report
from packager.commands.running.cases import (
    Case,
    given_case,
    given_sizes,
    input_specs,
    matching_shapes,
    running_shapes,
    specs_of,
)
from packager.commands.running.inputs import announce_random_inputs
from packager.commands.running.opening import open_bundle
from packager.errors import PackagerError, quote
from packager.runtime.manifest import read_manifest
from packager.runtime.model import Model, signature_index
from packager.support.history import unmasked
from packager.support.run_sizes import fixed_at

_MOST_LAYERS_SHOWN = 12
_MOST_SIZES_SHOWN = 12
_AT_OTHER_SIZES = (1, 3)  # a slice of the samples, whose first has integers of only 0 and 1
_ADVICE = {  # by whether the bundle was built from the model
    True: "lower -O or use --disable-pass to find the cause",
    None: "if it was built from this model, lower -O or use --disable-pass to find the cause",
    False: "give the model that it was built from, or build it again from this one",
}
_QUANTISER_STEP = "that is one step of a quantiser, in a few values, and later layers spread it"
_QUANTISER_ADVICE = (
    "right results may round a tie either way: without --tolerance, a quantised model is judged "
    "by its distance from the float model"
)


def verify(
    model: Path,
    bundle: Path,
    inputs: Sequence[Path],
    samples: int | None,
    tolerance: float | None,
    dim: Sizes,
    as_json: bool,
    runner: str | None,
    ssh: str | None,
) -> None:
    peer = f"onnxruntime {import_onnxruntime().__version__}"
    manifest = read_manifest(bundle)
    changed = changed_files(model, manifest)
    for path in changed or ():
        report("note", f"{path} is not the file that {bundle} was built from: its hash differs")
    is_same = None if changed is None else not changed
    with open_bundle(bundle, 0, runner, ssh) as packaged:
        checker = Checker(model, packaged, tolerance, are_random=not inputs)
        shapes = (
            _given_samples(packaged, bundle, inputs, dim)
            if inputs
            else _random_samples(model, packaged, bundle, dim, samples)
        )
        outcomes = [outcome for each in shapes for outcome in checker.check(each)]
        failure = next((outcome.failure for outcome in outcomes if outcome.failure), None)
        divergence = _locate(model, packaged, failure) if failure else None
    tolerance, count = outcomes[0].accuracy.tolerance, sum(each.samples for each in outcomes)
    if as_json:
        print_json(
            {
                "matches": failure is None,
                "same_model": is_same,
                "reference": peer,
                "tolerance": tolerance,
                "samples": count,
                "outputs": [
                    {"name": name, "dim": outcome.case.dim, **asdict(difference), "sample": sample}
                    for outcome in outcomes
                    for name, (difference, sample) in outcome.worst.items()
                ],
                "divergence": failure and divergence and _as_json(divergence, failure.sample),
            }
        )
    else:
        _print_table(outcomes)
    if failure:
        raise PackagerError(_explain(peer, failure, outcomes, divergence, is_same))
    if not as_json:
        bound = "the noise of quantisation" if _has_distances(outcomes) else f"{tolerance:g}"
        print(f"the bundle matches {peer}, to within {bound} on {plural(count, 'sample')}")


def _given_samples(
    packaged: Model, bundle: Path, files: Sequence[Path], dim: Sizes
) -> Iterable[Iterable[Sample]]:
    """For each shape that the files have."""
    shapes, case = running_shapes(packaged, bundle), None
    samples: dict[int, list[Sample]] = {}
    for file in files:
        case = given_case(packaged, shapes, file, dim, before=case)
        samples.setdefault(signature_index(packaged, case.feed), []).append(Sample(case, str(file)))
    return samples.values()


def _random_samples(
    model: Path, packaged: Model, bundle: Path, dim: Sizes, count: int | None
) -> Iterator[Iterable[Sample]]:
    """For each shape that `dim` allows."""
    shapes = running_shapes(packaged, bundle)
    runs = [
        (shape, trials(shape, given))
        for shape in map(shapes.__getitem__, matching_shapes(shapes, dim))
        for given in given_sizes(shape, dim)
    ]
    if packaged.inputs:
        announce_random_inputs()
    return (_samples_of(model, shape, own, count) for shape, own in runs)


def _samples_of(
    model: Path, shape: Mapping[str, Any], own: Sequence[Trial], count: int | None
) -> Iterator[Sample]:
    """Without a `count`, only the first of the sizes gets the usual number."""
    variants = [fixed_at(shape, trial.sizes) for trial in own]
    for trial, variant, demands in zip(
        own, variants, demands_by_size(model, variants), strict=False
    ):
        specs, is_first = specs_of(variant, "inputs"), trial is own[0]
        history = [
            unmasked(shape, earlier_sample(input_specs(shape, sizes), uniform_demands(demands), n))
            for n, sizes in enumerate(trial.earlier)
        ]
        feeds: Iterable[tuple[int, dict[str, Any]]]
        feeds = enumerate(random_samples(specs, demands, count, usual_count(variant)), 1)
        if not (count or is_first):
            feeds = itertools.islice(feeds, *_AT_OTHER_SIZES)
        for number, feed in feeds:
            case = Case(variant, unmasked(shape, feed), trial.sizes, history)
            yield Sample(case, f"random sample {number}")
        if is_first:
            pixels = Case(
                variant, unmasked(shape, pixel_sample(specs, demands)), trial.sizes, history
            )
            yield Sample(pixels, "a random sample from 0 to 255", is_spare=True)


def _locate(model: Path, packaged: Model, failure: Mismatch) -> Divergence | None:
    try:
        case, wrong, accuracy = failure.sample.case, failure.wrong, failure.accuracy
        return first_divergence(
            model, packaged, case, wrong, accuracy, failure.is_widened, failure.is_by_distance
        )
    except PackagerError as error:  # the mismatch is reported all the same
        report("warning", f"cannot find the first layer that diverges: {error}")
        return None


def _as_json(divergence: Divergence, sample: Sample) -> dict[str, object]:
    return {
        "dim": sample.case.dim,
        "sample": sample.name,
        "layers": [asdict(layer) for layer in divergence.layers],
        "tensor": divergence.tensor,
        **asdict(divergence.difference),
        "node": divergence.node,
    }


def _explain(
    peer: str,
    failure: Mismatch,
    outcomes: Sequence[Verdict],
    divergence: Divergence | None,
    is_same: bool | None,
) -> str:
    case, samples = failure.sample.case, sum(each.samples for each in outcomes)
    where = case.label and f" with {case.label}"
    where += f" on {failure.sample.name}" if samples > 1 else ""
    faults = "; ".join(f"output {quote(name)} {each.fault}" for name, each in failure.wrong.items())
    lines = [f"the bundle differs from {peer}{where}: {faults}"]
    if (distance := max(each.distance or 0 for each in failure.wrong.values())) > MAX_DISTANCE:
        lines.append(
            f"that is more than rounding: it is {distance:.3g} times as far from the float model "
            "as onnxruntime"
        )
    if case.sizes and len(outcomes) > 1:
        failed = [each.case.label for each in outcomes if each.failure]
        listed = "; ".join(failed[:_MOST_SIZES_SHOWN]) + "; ..." * (len(failed) > _MOST_SIZES_SHOWN)
        lines.append(f"it differs at {len(failed)} of the {len(outcomes)} sizes tried: {listed}")
    if divergence:
        layers = [f"{layer.op} {quote(layer.name)}" for layer in divergence.layers]
        if (hidden := len(layers) - _MOST_LAYERS_SHOWN) > 0:
            layers[_MOST_LAYERS_SHOWN - 1 : -1] = [f"{hidden} more"]
        if layers:
            lines.append(f"the first layer that diverges is {' + '.join(layers)}")
        lines.append(f"its tensor {quote(divergence.tensor)} {divergence.difference.fault}")
        if divergence.node is not None:
            algorithm = case.variant["nodes"][divergence.node]["algorithm"]
            lines[-1] += f", after kernel {divergence.node} ({algorithm})"
    if is_step := divergence is not None and divergence.is_quantiser_step:
        lines.append(_QUANTISER_STEP)
    lines.append(_QUANTISER_ADVICE if is_step and is_same is not False else _ADVICE[is_same])
    return "\n  ".join(lines)


def _print_table(outcomes: Sequence[Verdict]) -> None:
    rows = [["output", "error", "distance", "result", "shape" if outcomes[0].case.label else ""]]
    for outcome in outcomes:
        for name, d in _shown(outcome).items():
            distance = "" if d.distance is None else f"{d.distance:.2f}"
            result = "MISMATCH" if d.fault else "ok"
            rows.append([name, f"{d.error:.1e}", distance, result, outcome.case.label])
    if _has_distances(outcomes):
        print_table(rows, "<>><<")
    else:
        print_table([row[:2] + row[3:] for row in rows], "<><<")


def _has_distances(outcomes: Sequence[Verdict]) -> bool:
    return any(d.distance is not None for each in outcomes for d, _ in each.worst.values())


def _shown(outcome: Verdict) -> dict[str, Difference]:
    """A range has many sizes, so each shows only the outputs that fail, or else its worst."""
    found = {name: difference for name, (difference, _) in outcome.worst.items()}
    if not outcome.case.sizes:
        return found
    worst = max(found, key=lambda name: found[name].severity)
    return {name: each for name, each in found.items() if each.fault} or {worst: found[worst]}
