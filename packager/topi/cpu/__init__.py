"""Kernel templates for CPUs. Each serves every vector width, by reading the target."""

from typing import Any

from packager.topi.cpu.attention import Attention
from packager.topi.cpu.attention_rows import RowAttention
from packager.topi.cpu.block_scaled import BlockScaledDense
from packager.topi.cpu.chain import Chain
from packager.topi.cpu.dense import BlockedDense, Dense
from packager.topi.cpu.depthwise import Depthwise
from packager.topi.cpu.direct import Direct, Grouped, Pointwise
from packager.topi.cpu.narrow_groups import NarrowGroups
from packager.topi.cpu.pooling import Pooling
from packager.topi.cpu.prepared import Prepared
from packager.topi.cpu.recurrent import Recurrent
from packager.topi.cpu.sampling import Sampling
from packager.topi.cpu.winograd import WinogradF2, WinogradF3, WinogradF4
from packager.topi.template import Template

# An operator gets the first of these that applies.
PLAIN_TEMPLATES: tuple[type[Template[Any]], ...] = (
    Depthwise,
    Grouped,
    NarrowGroups,
    Pointwise,
    Direct,
    Dense,
    BlockedDense,
    BlockScaledDense,
    Attention,
    RowAttention,
    Pooling,
    Sampling,
    Recurrent,
)
WINOGRAD_TEMPLATES: tuple[type[Template[Any]], ...] = (WinogradF2, WinogradF3, WinogradF4)
# For kernels that a pass has joined.
JOINED_TEMPLATES: tuple[type[Template[Any]], ...] = (Chain, Prepared)
