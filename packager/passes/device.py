"""All that passes may know of the machine. Any target of the same kind runs their graph."""

from __future__ import annotations

from dataclasses import dataclass

from packager.ir.dtype import DType


@dataclass(frozen=True)
class Device:
    is_gpu: bool = False
    stores_half: bool = False  # --precision fp16 on a GPU
    # With --precision on a CPU, what convolutions and matmuls round these to.
    weights: DType = DType.FLOAT32
    activations: DType = DType.FLOAT32
    codes: DType = DType.UINT8  # the 8-bit activations that its dot instructions take
    has_short_dot: bool = True  # whether one multiplies pairs of 16-bit integers
    panel: int = 16  # as the target's


CPU = Device()


def anywhere(_device: Device) -> bool:
    return True


def on_cpu(device: Device) -> bool:
    return not device.is_gpu


def on_gpu(device: Device) -> bool:
    return device.is_gpu


def rounds_weights(device: Device) -> bool:
    return device.weights is not DType.FLOAT32


def in_half(device: Device) -> bool:
    return device.stores_half
