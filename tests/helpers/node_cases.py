"""Shares of ONNX's node cases, and those in scope that we refuse."""

import zlib

from conformance.cases import all_cases

KNOWN_REFUSALS = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_dequantizepacked_empty",
)


def share(one_in, residue):
    """Chosen by name alone, so that a case stays in or out as ONNX adds others."""
    return [case for case in all_cases() if zlib.crc32(case.name.encode()) % one_in == residue]
