"""Measurements that are kept, so that a report which is stopped goes on where it was."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import packager


class Results:
    def __init__(self, folder: Path, setting: object, time_budget: float | None) -> None:
        """`setting` is what every measurement depends on."""
        self._folder, self._setting = folder, setting
        self._deadline = None if time_budget is None else time.monotonic() + time_budget
        self._has_measured = False

    def get(self, name: str, recipe: object, measure: Callable[[], Any]) -> Any:
        """The kept result of this very recipe, or a new one. It must be plain JSON."""
        path = self._folder / f"{name}.json"
        digest = hashlib.sha256(repr((self._setting, recipe)).encode()).hexdigest()
        if path.is_file() and (kept := json.loads(path.read_text()))["recipe"] == digest:
            return kept["result"]
        if self._has_measured and self._deadline and time.monotonic() > self._deadline:
            raise packager.PackagerError(
                f"the time budget ran out before {name}\n  run the same command again to go on"
            )
        result, self._has_measured = measure(), True
        write_whole(path, json.dumps({"recipe": digest, "result": result}))
        return result


def write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
