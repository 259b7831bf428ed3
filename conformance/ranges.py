"""Opens a case's input dimensions: each distinct extent becomes a range around itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.batches import joined, ranges_of
from conformance.cases import Case
from packager import PackagerError
from packager.import_.importer import attempt_import
from packager.import_.inputs import Bindings
from packager.import_.refusals import refusal_text
from packager.ir import sizes

MOST_IN_BATCH = 10  # cases, as a bundle has a limit on its dimensions


@dataclass(frozen=True)
class Opening:
    case: Case
    is_ranged: bool = False  # whether the import left any dimension more than one size
    refusal: str = ""  # why some extent stays closed


def opened(case: Case) -> Opening:
    """With as many extents as the importer takes. A 1 stays closed where it is a broadcast."""
    extents = sorted({n for x in joined([case])[1].values() for n in x.shape}, reverse=True)
    if not (best := _tried(case, extents)).refusal:
        return best
    if 1 in extents:
        extents.remove(1)
        if not (best := _tried(case, extents)).refusal:
            return best
    refusal, best = best.refusal, Opening(case)
    for extent in extents:
        if not (wider := _tried(case, [*best.case.opened, extent])).refusal:
            best = wider
    return replace(best, refusal=refusal)


def _tried(case: Case, extents: Sequence[int]) -> Opening:
    case = replace(case, opened=tuple(extents))
    model, feeds = joined([case])
    try:
        attempt = attempt_import(model, None, Bindings(dim=ranges_of([case])))
    except Exception as error:  # noqa: BLE001 - a bug stays open, so that the case's run shows it
        is_bug = not isinstance(error, PackagerError) or "report this" in str(error)
        return Opening(case, refusal="" if is_bug else str(error))
    if attempt.causes:
        return Opening(case, refusal=refusal_text(attempt.causes))
    graph = attempt.graph
    own = [int(each.name.rpartition("_")[2]) for each in graph.dimensions]
    takes_own_sizes = (
        all(each.allowed is None or own[each.index] in each.allowed for each in graph.dimensions)
        and all(each.checked_after or each.condition.holds(own) for each in graph.requirements)
        and all(sizes.at(value.shape, own) == feeds[value.name].shape for value in graph.inputs)
    )
    refusal = "" if takes_own_sizes else "the ranges that are left exclude the case's own sizes"
    return Opening(case, bool(graph.dimensions), refusal)
