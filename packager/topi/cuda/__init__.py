"""Kernel templates for NVIDIA GPUs. Each serves every architecture, by reading the target."""

from typing import Any

from packager.topi.cuda.attention import Attention
from packager.topi.cuda.convolution import ImplicitGemm
from packager.topi.cuda.dense import Dense
from packager.topi.cuda.depthwise import Depthwise
from packager.topi.cuda.matvec import Matvec
from packager.topi.cuda.reduction import Reduction
from packager.topi.cuda.winograd import WinogradF2, WinogradF4
from packager.topi.template import Template

# An operator gets the first of these that applies.
PLAIN_TEMPLATES: tuple[type[Template[Any]], ...] = (
    Depthwise,
    ImplicitGemm,
    Dense,
    Matvec,
    Attention,
)
WINOGRAD_TEMPLATES: tuple[type[Template[Any]], ...] = (WinogradF2, WinogradF4)
# Larger tiles round too much in half precision.
HALF_WINOGRAD_TEMPLATES = WINOGRAD_TEMPLATES[:1]
# Reduction takes a whole kernel, once fusion has made it.
TEMPLATES: tuple[type[Template[Any]], ...] = (*PLAIN_TEMPLATES, *WINOGRAD_TEMPLATES, Reduction)
