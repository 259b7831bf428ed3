"""What differs between a build for a CPU and one for a GPU, behind one interface."""

from packager.backends.base import Backend, Device
from packager.backends.cpu import CpuBackend
from packager.backends.cuda import CudaBackend
from packager.target import Target

__all__ = ["CPU", "CUDA", "Backend", "Device", "backend_of"]

CPU, CUDA = CpuBackend(), CudaBackend()


def backend_of(target: Target) -> Backend:
    return CUDA if target.gpu else CPU
