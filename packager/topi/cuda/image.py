"""What the GPU's convolutions share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packager.ir.dtype import DType
from packager.ir.graph import Node
from packager.kernel import expr as e
from packager.kernel.expr import Expr, Index
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.memory import View
from packager.topi.common.convolution import CHANNELS, adding_bias, window_of
from packager.topi.cuda.epilogue import Epilogue
from packager.topi.cuda.template import CudaTemplate, are_float_tensors, has_ranged_b
from packager.topi.window import WindowAxis


def is_float_conv(node: Node) -> bool:
    is_float = node.op == "Conv" and are_float_tensors(*node.operands, node.output)
    return is_float and not has_ranged_b(node)


def is_packable_conv(node: Node) -> bool:
    return is_float_conv(node) and node.operands[1].data is not None


def conv_window(template: CudaTemplate[Any]) -> tuple[WindowAxis, ...]:
    return window_of(template, template.view(1).shape[2:])


def conv_epilogue(template: CudaTemplate[Any], run: int) -> Epilogue:
    return Epilogue(template.workload, CHANNELS, run, adding_bias(template))


def load_or_zero(k: GpuKernel, view: View, position: Sequence[Index], lanes: int) -> Expr:
    """A vector of channels of an image, as float32. Beyond the image's edges it is zero."""
    held = k.local(e.splat(e.const(0, view.buffer.dtype), lanes))
    with k.when(e.all_of(map(e.within, map(e.index, position[2:]), view.shape[2:]))):
        k.set(held, k.load(view.buffer, view.offset(position), lanes))
    return e.cast(k.get(held), DType.FLOAT32)
