"""Kernel templates for NVIDIA GPUs. Each serves every architecture, by reading the target."""

from typing import Any

from packager.topi.template import Template

# An operator gets the first of these that applies.
PLAIN_TEMPLATES: tuple[type[Template[Any]], ...] = ()
WINOGRAD_TEMPLATES: tuple[type[Template[Any]], ...] = ()
# Larger tiles round too much in half precision.
HALF_WINOGRAD_TEMPLATES = WINOGRAD_TEMPLATES[:1]
