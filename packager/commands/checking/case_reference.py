"""onnxruntime's results for a case of a bundle: after its earlier runs, and as it was built."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from packager.commands.checking.reference import Reference
from packager.commands.checking.ties import Arrays
from packager.commands.running.cases import Case, specs_of
from packager.runtime.manifest import states_of


class CaseReference(Reference):
    """It feeds each state its own output. Of the outputs in `last_rows` it gives only that row."""

    def __init__(
        self,
        path: Path,
        case: Case,
        names: Sequence[str],
        is_widened: bool = False,
        perturbed: Arrays | None = None,
        is_unrounded: bool = False,
        last_rows: Collection[str] = (),
    ) -> None:
        self._names, self._last_rows = names, last_rows
        self._pairs = {state["name"]: state["output"] for state in states_of(case.variant)}
        self._latest: tuple[object, Arrays] = None, {}  # a history, and the state after it
        super().__init__(
            path,
            {
                **case.feed,
                **{x.name: np.empty(x.shape, x.dtype) for x in specs_of(case.variant, "states")},
            },
            [*dict.fromkeys((*names, *self._pairs.values()))],
            case.variant["constants"],
            is_widened,
            perturbed,
            bool(case.sizes or case.history) and not perturbed,  # noise has the shapes of one run
            is_unrounded,
            {port["name"]: port.get("labels", ()) for port in case.variant["outputs"]},
        )

    def outputs(self, case: Case, controls: Arrays | None = None) -> dict[str, np.ndarray]:
        """`controls` are more inputs, for the earlier runs too."""
        return self.outputs_from({**case.feed, **(controls or {}), **self.state(case, controls)})

    def outputs_from(self, inputs: Arrays) -> dict[str, np.ndarray]:
        """For inputs that include the state."""
        found = self.run(inputs)
        return {n: found[n][..., -1:, :] if n in self._last_rows else found[n] for n in self._names}

    def state(self, case: Case, controls: Arrays | None = None) -> Arrays:
        """Before the case's own run."""
        if case.history and self._latest[0] is case.history and not controls:
            return self._latest[1]
        state = {}
        for info, port in zip(
            specs_of(case.variant, "states"), states_of(case.variant), strict=True
        ):
            shape = [0 if axis == port.get("axis") else n for axis, n in enumerate(info.shape)]
            state[info.name] = np.zeros(shape, info.dtype)
        for feed in case.history:
            found = self.run({**feed, **(controls or {}), **state})
            state = {name: found[output] for name, output in self._pairs.items()}
        if not controls:
            self._latest = case.history, state
        return state
