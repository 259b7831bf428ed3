"""All that passes may know of the machine. Any target of the same kind runs their graph."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    is_gpu: bool = False
    stores_half: bool = False  # --precision fp16


CPU = Device()


def anywhere(_device: Device) -> bool:
    return True


def on_cpu(device: Device) -> bool:
    return not device.is_gpu


def on_gpu(device: Device) -> bool:
    return device.is_gpu


def in_half(device: Device) -> bool:
    return device.stores_half
