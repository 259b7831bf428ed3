"""The machines that bundles are built for."""

from packager.target.description import Gpu, Target
from packager.target.names import resolve_target, resolve_variants

__all__ = ["Gpu", "Target", "resolve_target", "resolve_variants"]
