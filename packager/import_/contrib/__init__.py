"""onnxruntime's own operators, which its optimiser and its quantiser write.

Each expands into standard operators, in the form that the passes recognise.
"""

from packager.import_.contrib import (  # noqa: F401 - they fill the tables
    attention,
    block_weights,
    distances,
    dynamic_quantization,
    fused,
    grouped_attention,
    normalization,
    rotary,
    static_quantization,
)
from packager.import_.contrib.registry import DOMAIN, SCHEMAS

__all__ = ["DOMAIN", "SCHEMAS"]
