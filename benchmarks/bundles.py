"""Bundles that are built once, so that timing can be repeated without building."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import packager
from benchmarks.models import fixed_dimensions
from packager.target import resolve_target
from packager.tune.log_file import read_log

_SOURCES = ("packager/**/*.py", "runtime_c/**/*.[ch]", "templates/*.in")


@cache
def compiler_digest() -> str:
    root = Path(packager.__file__).parent.parent
    paths = sorted(path for pattern in _SOURCES for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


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
        """Build again only if the compiler, the target, the model or the log has changed."""
        bundle = self.folder / model.resolve().parent.name / f"{model.stem}-{kind}"
        stamp = bundle.with_name(f"{bundle.name}.stamp")
        files = [(str(path.resolve()), path.stat().st_mtime_ns) for path in (model, log) if path]
        recipe = repr((compiler_digest(), resolve_target(self.target), self.target, files))
        if not (bundle.is_dir() and stamp.is_file() and stamp.read_text() == recipe):
            stamp.unlink(missing_ok=True)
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
            stamp.write_text(recipe)
        return bundle


def _thread_counts(log: Path) -> set[int]:
    return {record.threads for record in read_log(log).records}
