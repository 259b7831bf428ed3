"""Names one of a bundle's variants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packager.runtime.manifest import describe_dim, targets_of


def shape_label(variant: Mapping[str, Any]) -> str:
    """The sizes that set a variant apart from the bundle's other shapes, if it has any."""
    others = [each.get("dim") or {} for each in variant.get("variants") or ()]
    own = variant.get("dim") or {}
    return describe_dim({k: n for k, n in own.items() if any(o.get(k) != n for o in others)})


def variant_label(variant: Mapping[str, Any]) -> str:
    """What to add to a phrase, so that it says which of several variants it is about."""
    level = f" for {variant['target']}" if len(targets_of(variant)) > 1 else ""
    return level + (f" with {label}" if (label := shape_label(variant)) else "")
