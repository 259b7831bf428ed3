"""python -m conformance: run the cases, and list each one that does not pass."""

from __future__ import annotations

import argparse
import re
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from conformance.cases import Case, all_cases, binds_inputs, fed
from conformance.runner import Outcome, Verdict, run_cases
from conformance.table import format_table, groups, passing_share


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only cases with such a name")
    parser.add_argument("--op", action="append", metavar="NAME[,NAME]", help="only these operators")
    parser.add_argument("--no-expanded", action="store_true", help="skip the *_expanded cases")
    parser.add_argument("--ranged", action="store_true", help="give each input extent a range")
    parser.add_argument("--fed", action="store_true", help="bind no input as a constant")
    parser.add_argument("-O", "--opt-level", type=int, choices=range(4), default=3)
    parser.add_argument("--target", default="host")
    parser.add_argument("--runner", metavar="COMMAND", help="as for `packager run`")
    parser.add_argument("-j", "--jobs", type=int, default=1)
    parser.add_argument("--list", action="store_true", help="name the cases and run none")
    parser.add_argument("-v", "--verbose", action="store_true", help="list passes too")
    parser.add_argument(
        "--batch", type=int, default=24, metavar="N", help="cases that share a bundle (default 24)"
    )
    parser.add_argument("--table", type=Path, metavar="FILE", help="write the operator table")
    parser.add_argument(
        "--at-least", type=float, default=0, metavar="PERCENT", help="fail if fewer cases pass"
    )
    arguments = parser.parse_args()
    if min(arguments.jobs, arguments.batch) < 1:
        parser.error("-j and --batch must be positive")
    if arguments.table and (arguments.k or arguments.op or arguments.no_expanded):
        parser.error("--table needs all cases")
    if arguments.table and (arguments.ranged or arguments.fed):
        parser.error("--table is for fixed shapes, and runs the cases both bound and fed")
    return arguments


def _run(cases: Sequence[Case], arguments: argparse.Namespace) -> list[tuple[Case, Outcome]]:
    results = []
    options = {"target": arguments.target, "runner": arguments.runner}
    sharing = arguments.jobs, arguments.batch
    for case, outcome in run_cases(
        cases, arguments.opt_level, *sharing, ranged=arguments.ranged, **options
    ):
        results.append((case, outcome))
        if arguments.verbose or outcome.verdict is not Verdict.PASS or outcome.detail:
            note = f" (out of scope: {case.out_of_scope})" if case.out_of_scope else ""
            detail = textwrap.indent(outcome.detail, "    ")
            print(f"{outcome.verdict}: {case.name}{note}\n{detail}".rstrip(), flush=True)
    return results


def main() -> int:
    arguments = _arguments()
    operators = {name for names in arguments.op or () for name in names.split(",")}
    cases = [
        fed(case) if arguments.fed else case
        for case in all_cases()
        if re.search(arguments.k, case.name)
        and (not operators or case.operator in operators)
        and not (arguments.no_expanded and "_expanded" in case.name)
    ]
    if arguments.list:
        for case in cases:
            print(case.name, case.operator, case.out_of_scope, sep="\t")
        return 0
    # Or a mistake in the flags would show as the refusal of every case, which is no failure.
    # It runs in a child too, since CUDA does not work in the forks of a process that has used it.
    relu = [case for case in all_cases() if case.name == "test_relu"]
    ((_, trial),) = run_cases(relu, 0, 1, 1, target=arguments.target, runner=arguments.runner)
    if trial.verdict is Verdict.REFUSED:
        sys.exit(f"error: {trial.detail}")
    results = _run(cases, arguments)
    for title, counts in groups(results):
        print(
            f"{title}: {counts.total()} cases", *(f"{n} {v}" for v, n in counts.items()), sep=", "
        )
    if arguments.ranged:
        kept = [outcome.is_ranged for _, outcome in results if outcome.verdict is Verdict.PASS]
        print(f"of the passes, {sum(kept)} stayed ranged and {kept.count(False)} have one size")
    again = []
    if arguments.table:  # feeding changes only the cases that had an input bound
        again = _run([fed(case) for case in cases if binds_inputs(case)], arguments)
        latest = {case.name: (case, outcome) for case, outcome in (*results, *again)}
        table = format_table(results, list(latest.values()), arguments.opt_level)
        arguments.table.write_text(table, encoding="utf-8")
    if (share := passing_share(results)) < arguments.at_least / 100:
        sys.exit(f"error: {share:.2%} of the cases pass, not {arguments.at_least:g}%")
    verdicts = {outcome.verdict for _, outcome in (*results, *again)}
    return not verdicts.isdisjoint((Verdict.WRONG, Verdict.CRASH))


if __name__ == "__main__":
    sys.exit(main())
