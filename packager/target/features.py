"""Adds features to a target, or takes them away."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from packager.errors import PackagerError
from packager.target.catalog import (
    CPUS,
    DOT_FEATURES,
    FEATURES,
    IDLE_FEATURES,
    LEVELS,
    PORTABLE_EXTENSIONS,
    PORTABLE_LEVELS,
    x86_target,
)
from packager.target.description import Target
from packager.target.spelling import did_you_mean


def with_features(base: Target, changes: Iterable[str]) -> Target:
    """Apply LLVM's `+feature` and `-feature` in order. A feature brings what it builds on."""
    known, idle = FEATURES[base.architecture], IDLE_FEATURES[base.architecture]
    chosen = set(base.features)
    for change in changes:
        name, is_added = change.lstrip("+-"), not change.startswith("-")
        if (name, is_added) in (("neon", False), ("soft-float", True)):
            raise PackagerError(
                f"cannot build with {change}: ARM bundles need NEON and hard float\n  leave it out"
            )
        if name in known and is_added:
            chosen |= _with_foundations(name, base.architecture)
        elif name in known:
            chosen = {f for f in chosen if name not in _with_foundations(f, base.architecture)}
        elif name not in idle:
            raise PackagerError(
                f"{base.architecture} has no feature {name!r}{did_you_mean(name, [*known, *idle])}"
                f"\n  those that matter are: {', '.join(known)}"
            )
    if not DOT_FEATURES.keys() >= chosen.symmetric_difference(base.features):
        return having(base.architecture, chosen)
    # It is still the same CPU to a float32 model, so it keeps its name and its caches.
    stem = _name_without(base.name, DOT_FEATURES)
    usual = CPUS[stem].features if stem in CPUS else ()
    differences = [
        name if name in chosen else f"-{name}"
        for name in known
        if name in DOT_FEATURES and (name in chosen) != (name in usual)
    ]
    features = tuple(name for name in known if name in chosen)
    return replace(base, name="+".join([stem, *differences]), features=features)


def narrowed(target: Target, activations: Collection[str]) -> Target:
    """Without the dot-product features that multiply none of these types."""
    unused = {name for name, types in DOT_FEATURES.items() if set(types).isdisjoint(activations)}
    if "avx512vnni" in target.features:
        unused.add("avxvnni")  # the same instructions, on half the lanes
    features = tuple(name for name in target.features if name not in unused)
    return replace(target, name=_name_without(target.name, unused), features=features)


def portable_variants() -> tuple[Target, ...]:
    """All that `x86-64` can hold, best first."""
    return tuple(
        with_features(LEVELS[level], extension)
        for level in PORTABLE_LEVELS
        for extension in (*PORTABLE_EXTENSIONS.get(level, ()), ())
    )


def having(architecture: str, present: Collection[str]) -> Target:
    """The target with just these features: the best level within them, plus the rest."""
    features = tuple(
        name
        for name in FEATURES[architecture]
        if _with_foundations(name, architecture) <= set(present)
    )
    level = [
        level
        for level in LEVELS.values()
        if level.architecture == architecture and set(level.features) <= set(features)
    ][-1]
    name = "+".join([level.name, *(f for f in features if f not in level.features)])
    if architecture == "x86_64":
        return x86_target(name, features)
    return replace(level, name=name, features=features)


def _name_without(name: str, features: Collection[str]) -> str:
    return "+".join(part for part in name.split("+") if part.lstrip("-") not in features)


def _with_foundations(feature: str, architecture: str) -> set[str]:
    below = (_with_foundations(name, architecture) for name in FEATURES[architecture][feature])
    return {feature}.union(*below)
