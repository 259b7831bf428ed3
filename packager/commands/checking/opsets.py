"""Restamps a model whose opset is newer than onnxruntime reads, where that keeps its meaning."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from packager.errors import PackagerError, escape
from packager.import_.model_file import domain_of
from packager.import_.schemas import default_attributes, find_schema
from packager.import_.survey import nested_nodes

_DOMAINS = ("", "ai.onnx.ml")  # those whose history the onnx package has


@dataclass(frozen=True)
class Restamp:
    domain: str
    stated: int
    readable: int
    # Operators of the model that were revised since, with the same attributes. Such a revision
    # admits more types or ranks, and onnxruntime refuses a node that needs them.
    widened: frozenset[str]

    def __str__(self) -> str:
        return f"onnxruntime reads {self._opset(self.readable)}, not {self._opset(self.stated)}"

    def refusal(self, path: Path, operators: Iterable[str], detail: str = "") -> PackagerError:
        return PackagerError(
            f"{self}, in which {path} uses a new form of {escape(', '.join(sorted(operators)))}"
            f"{detail}\n  save the model with {self._opset(self.readable)} and build it again, "
            "or upgrade onnxruntime"
        )

    def _opset(self, version: int) -> str:
        return f"{self.domain} opset {version}".lstrip()


def lower_opsets(model: onnx.ModelProto, path: Path, newest: Callable[[str], int]) -> list[Restamp]:
    """In place. `newest` gives the last opset of a domain that onnxruntime reads."""
    scopes = [(model.opset_import, model.graph.node)]
    scopes += [(function.opset_import, function.node) for function in model.functions]
    stamps = [
        (entry, nodes)
        for imports, nodes in scopes
        for entry in imports
        if (domain := domain_of(entry.domain)) in _DOMAINS and entry.version > newest(domain)
    ]
    used: dict[tuple[str, int], set[str]] = {}
    for entry, nodes in stamps:
        domain = domain_of(entry.domain)
        used.setdefault((domain, entry.version), set()).update(
            node.op_type for node in nested_nodes(nodes) if domain_of(node.domain) == domain
        )
        entry.version = newest(domain)
    return [_restamp(path, *stamp, newest(stamp[0]), each) for stamp, each in used.items()]


def _restamp(path: Path, domain: str, stated: int, readable: int, used: set[str]) -> Restamp:
    if not domain and stated > onnx.defs.onnx_opset_version():
        raise PackagerError(
            f"{path} uses opset {stated}, which neither onnx nor onnxruntime knows\n"
            f"  save the model with opset {readable}, or upgrade both"
        )
    widened: set[str] = set()
    changed: set[str] = set()
    for op in used:
        new, old = (find_schema(op, domain, version) for version in (stated, readable))
        if new and new.since_version > readable:
            is_same = old and old.attributes.keys() == new.attributes.keys() and not new.deprecated
            is_same = is_same and old and default_attributes(old) == default_attributes(new)
            (widened if is_same else changed).add(op)
    restamp = Restamp(domain, stated, readable, frozenset(widened))
    if changed:
        raise restamp.refusal(path, changed)
    return restamp


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from nested_nodes(model.graph.node)
    for function in model.functions:
        yield from nested_nodes(function.node)
