"""What differs between two builds of one model."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from packager.runtime.params import PAYLOAD_OFFSET


@dataclass(frozen=True)
class Kernel:
    code: str  # LLVM IR, without the symbol: one kernel more would renumber all that follow
    tasks: int
    summary: str = field(compare=False)
    path: Path = field(compare=False)


def kernels_of(build):
    """By the name of the node that calls each, and a count where names repeat."""
    graph = json.loads((build / "bundle/graph.json").read_text(encoding="utf-8"))
    seen, kernels = Counter(), {}
    for node in graph["nodes"]:
        seen[node["name"]] += 1
        for number, each in enumerate((node, *node.get("versions", ()))):
            path = build / "ir" / f"{each['symbol']}.ll"
            code = path.read_text(encoding="utf-8").replace(each["symbol"], "")
            summary = f"{'+'.join(node['ops'])} {node['output_shape']} {each['algorithm']}"
            summary += f", version {number}" * bool(number)
            kernels[node["name"], seen[node["name"]], number] = Kernel(
                code, each["tasks"], summary, path
            )
    return kernels


def differences(base, ours):
    """A line for each. A refusal is one, even on both sides, since it would hide the others."""
    refusals = [path for build in (base, ours) if (path := build / "refusal.txt").exists()]
    if refusals:
        return [f"refused: {path.read_text(encoding='utf-8')}\n    {path}" for path in refusals]
    old, new = kernels_of(base), kernels_of(ours)
    lines = [f"removed: {old[key].summary}" for key in old if key not in new]
    lines += [f"added: {new[key].summary}" for key in new if key not in old]
    lines += [
        f"changed: {new[key].summary}\n    diff {old[key].path} {new[key].path}"
        for key in new
        if key in old and old[key] != new[key]
    ]
    if _weights_of(base) != _weights_of(ours):
        lines.append("changed: the weights in params.bin")
    return list(dict.fromkeys(lines))  # calls of one kernel


def _weights_of(build):
    """Past the header, which holds the bundle's id."""
    return (build / "bundle/params.bin").read_bytes()[PAYLOAD_OFFSET:]
