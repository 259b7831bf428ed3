"""Bundles that are built once, so that timing can be repeated without building."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import packager
from benchmarks.models import fixed_dimensions
from packager.tune.log_file import read_log


@dataclass(frozen=True)
class Bundles:
    folder: Path
    target: str = "host"
    logs: Path | None = None  # holds NAME.log for the models that were tuned

    def untuned(self, model: Path) -> Path:
        return self._built(model, "untuned", None, None)

    def tuned(self, model: Path, threads: int) -> Path | None:
        """None if no log has a schedule for this model and thread count."""
        log = self.logs and self.logs / f"{model.stem}.log"
        if log is None or not log.is_file() or threads not in _thread_counts(log):
            return None
        return self._built(model, f"tuned-{threads}", log, threads)

    def _built(self, model: Path, kind: str, log: Path | None, threads: int | None) -> Path:
        bundle = self.folder / model.resolve().parent.name / f"{model.stem}-{kind}"
        bundle.parent.mkdir(parents=True, exist_ok=True)
        packager.build(
            model,
            bundle,
            name="model",
            target=self.target,
            dim=fixed_dimensions(model),
            tuning_log=log,
            tuned_for_threads=threads,
        )
        return bundle


def _thread_counts(log: Path) -> set[int]:
    return {record.threads for record in read_log(log).records}
