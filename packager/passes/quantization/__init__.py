"""Keeps a quantised model's weights and activations as narrow as its file has them.

QDQ, QOperator and dynamic quantisation all become a Conv or a MatMul of 8-bit codes with int32
sums, and elementwise operators that fuse into its epilogue.
"""

from __future__ import annotations

from packager.backends import Device
from packager.ir.graph import Graph
from packager.passes.constants import fold_all_but
from packager.passes.quantization.codes import keep_codes
from packager.passes.quantization.integer_sums import alike_in_pairs
from packager.passes.quantization.products import narrow_products
from packager.passes.quantization.requantization import fold_requantization
from packager.passes.quantization.spellings import respell
from packager.topi.registry import Trait, has_trait


def lower_quantization(graph: Graph, device: Device) -> Graph:
    if not any(has_trait(node, Trait.QUANTIZED) for node in graph.nodes):
        return graph
    graph = fold_all_but(graph, "DequantizeLinear")
    graph = keep_codes(respell(graph, device.codes), device.codes)
    return fold_requantization(alike_in_pairs(narrow_products(graph, device)))
