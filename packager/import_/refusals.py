"""Carries refusals through the graph in place of values, so that all are reported at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, final

from packager.errors import escape
from packager.ir.sizes import Dimension

_MAX_NAMES = 8
_MAX_MESSAGES = 12
_ANY_NODE = (
    "check the shapes that the flags give, correct the model, "
    "or cut it before that node with --output-names"
)
UNFUSED_DECODER = "build the decoder as it was exported, before onnxruntime fused its attention"
_DECODERS = (
    "DecoderAttention",
    "DecoderMaskedMultiHeadAttention",
    "DecoderMaskedSelfAttention",
    "PagedAttention",
    "SparseAttention",
)
# By operator, or by domain.
_REASONS = {
    **dict.fromkeys(
        (f"com.microsoft.{name}" for name in _DECODERS),
        UNFUSED_DECODER,
    ),
    **dict.fromkeys(
        ("com.microsoft.nchwc", "com.ms.internal.nhwc"),
        "onnxruntime wrote it for one machine: save the model with ORT_ENABLE_EXTENDED",
    ),
}


@dataclass(frozen=True)
class Unsupported:
    operator: str  # with its domain, if that is not the default one
    node: str
    reads: tuple[str, ...] = ()  # where the model can be cut to leave the node out
    gives: tuple[str, ...] = ()


@dataclass(frozen=True)
class OpenShape:
    """Inputs whose shapes a flag has yet to decide."""

    message: str
    shapes: Mapping[str, tuple[int | str, ...] | None] = field(compare=False)  # of all inputs


@dataclass(frozen=True)
class NeedsFixedSize:
    """A node that cannot take these dimensions' ranges."""

    message: str
    dimensions: Sequence[Dimension] = field(compare=False)


Cause: TypeAlias = Unsupported | OpenShape | NeedsFixedSize | str


@final
@dataclass(frozen=True, eq=False)
class Refused:
    """Stands for a value that cannot be imported, for its own `cause` or for earlier ones."""

    cause: Cause | None = None
    earlier: tuple[Refused, ...] = ()
    is_data: bool = True  # false if it might have turned out to be known at build time
    is_failure: bool = False  # whether its own cause would fail any runtime that got there


class BlockedError(Exception):
    """Leaves the import of a node whose subgraph or function was refused."""

    def __init__(self, refused: Refused) -> None:
        self.refused = refused


def causes(refused: Sequence[Refused]) -> list[Cause]:
    """Each one once, the earliest first."""
    return list(dict.fromkeys(each.cause for each in _origins(refused) if each.cause))


def sure_failure(refused: Refused) -> str:
    """What a run would fail with. Empty if the build has anything else against it."""
    origins = _origins([refused])
    is_failure = origins and all(each.is_failure for each in origins)
    return str(origins[0].cause).partition("\n")[0] if is_failure else ""


def _origins(refused: Sequence[Refused]) -> list[Refused]:
    found: list[Refused] = []
    seen: set[Refused] = set()
    stack = [(each, False) for each in reversed(refused)]
    while stack:
        each, is_ready = stack.pop()
        if is_ready and each.cause is not None:
            found.append(each)
        elif each not in seen:
            seen.add(each)
            stack += [(each, True), *((earlier, False) for earlier in reversed(each.earlier))]
    return found


def describe(found: Sequence[Cause]) -> list[str]:
    """One message for all unsupported operators, then one for each other cause."""
    unsupported = [cause for cause in found if isinstance(cause, Unsupported)]
    others = [
        cause if isinstance(cause, str) else cause.message
        for cause in found
        if not isinstance(cause, Unsupported)
    ]
    if len(others) > _MAX_MESSAGES:
        others[_MAX_MESSAGES:] = [f"and {len(others) - _MAX_MESSAGES} more"]
    return [_describe_unsupported(unsupported), *others] if unsupported else others


def refusal_text(found: Sequence[Cause]) -> str:
    """The messages that have no fix of their own come last, and share one."""
    messages = sorted(describe(found), key=lambda message: "\n" not in message)
    return "\n  also: ".join(messages) + ("" if "\n" in messages[-1] else f"\n  {_ANY_NODE}")


def _describe_unsupported(nodes: Sequence[Unsupported]) -> str:
    by_operator = defaultdict(list)
    for node in nodes:
        by_operator[node.operator].append(node.node)
    lines = ["the model has unsupported operators:"]
    for operator, names in by_operator.items():
        reason = _REASONS.get(operator) or _REASONS.get(operator.rpartition(".")[0])
        lines.append(f"{escape(operator)}: {listed(names)}" + (f" ({reason})" if reason else ""))
    lines.append(
        "cut the model before them with --output-names or after them with --input-names, "
        "or export it without them"
    )
    if nodes[0].reads:
        lines.append(f"{nodes[0].node!r} reads {listed(nodes[0].reads)}")
    if nodes[-1].gives:
        lines.append(f"{nodes[-1].node!r} gives {listed(nodes[-1].gives)}")
    return "\n  ".join(lines)


def listed(names: Iterable[str]) -> str:
    quoted = list(map(repr, dict.fromkeys(names)))
    rest = len(quoted) - _MAX_NAMES
    return ", ".join(quoted[:_MAX_NAMES]) + (f" and {rest} more" if rest > 0 else "") or "none"
