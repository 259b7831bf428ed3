"""Shares of ONNX's node cases, and those that a GPU refuses."""

import zlib

from conformance.cases import all_cases

# They measure a size or draw random numbers.
CPU_ONLY = tuple(
    f"test_{name}"
    for name in ("compress", "nonmaxsuppression", "nonzero", "training_dropout", "unique")
)


def share(one_in, residue):
    """Chosen by name alone, so that a case stays in or out as ONNX adds others."""
    return [case for case in all_cases() if zlib.crc32(case.name.encode()) % one_in == residue]
