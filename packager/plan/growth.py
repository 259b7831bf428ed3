"""Says why params.bin is much larger than the model's weights, and how to trade that away."""

from __future__ import annotations

from packager.plan.plan import Plan

_MUCH_LARGER = 1.2  # times
_LEAST_BYTES = 1_000_000  # that are worth a word


def growth_note(stored: int, folded: int, packed: int, plan: Plan) -> str | None:
    """The model's weights take `stored` bytes as imported, `folded` after the passes, and
    `packed` in params.bin."""
    if packed < max(_MUCH_LARGER * stored, stored + _LEAST_BYTES):
        return None
    lines = [f"params.bin takes {_megabytes(packed)}, and the model's weights {_megabytes(stored)}"]
    least = (packed - stored) / 10
    if folded - stored > least:
        each = ", for each shape" * (len(plan.signatures) > 1)
        lines.append(
            f"{_megabytes(folded - stored)} are constants that the build computed{each}, such as "
            "dequantised weights; --disable-pass fold_constants computes them in every run instead"
        )
    if packed - folded > least:
        steps = (step for variant in plan.variants for step in variant.steps)
        is_transformed = any(step.algorithm.startswith("winograd") for step in steps)
        cause, name = (
            ("Winograd's transform", "winograd")
            if is_transformed
            else ("padding to whole vectors", "select_templates")
        )
        lines.append(
            f"{_megabytes(packed - folded)} come from {cause}, which makes those layers faster; "
            f"--disable-pass {name} trades that speed for size"
        )
    return "\n  ".join(lines)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
