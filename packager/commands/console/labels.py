"""Names one of a bundle's variants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packager.runtime.manifest import describe_dim, shapes_of, targets_of


def shape_label(variant: Mapping[str, Any], sizes: Mapping[str, int] | None = None) -> str:
    """What sets a variant apart from the bundle's other shapes, and a run's `sizes` in ranges."""
    others = [each.get("dim") or {} for each in variant.get("variants") or ()]
    own = variant.get("dim") or {}
    listed = {k: n for k, n in own.items() if any(o.get(k) != n for o in others)}
    return describe_dim({**listed, **(sizes or {})})


def variant_label(variant: Mapping[str, Any], sizes: Mapping[str, int] | None = None) -> str:
    """What to add to a phrase, so that it says which of several variants it is about."""
    level = f" for {variant['target']}" if len(targets_of(variant)) > 1 else ""
    return level + (f" with {label}" if (label := shape_label(variant, sizes)) else "")


def range_texts(variant: Mapping[str, Any]) -> dict[str, str]:
    """As `--dim` takes them, by name."""
    return {
        each["name"]: f"{each['low']}..{each['high']}@{each['typical']}"
        for each in variant.get("dimensions") or ()
    }


def ranges_label(manifest: Mapping[str, Any]) -> str:
    """Of all a bundle's shapes, which may have narrowed them differently."""
    labels = (describe_dim(range_texts(shape)) for shape in shapes_of(manifest))
    return " or ".join(filter(None, dict.fromkeys(labels)))
