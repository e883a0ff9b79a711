"""Builds SPIR-V modules, and sees that they leave the device again.

dpctl never gives back the OpenCL or Level Zero objects that it makes for a module and its kernels. Each program would
keep megabytes for as long as the worker lives.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import c_void_p

from cotiled.drivers.sycl import native
from cotiled.drivers.sycl.context import Context


def build(
    context: Context, module: bytes, names: Sequence[str], options: bytes = b""
) -> dict[str, native.Kernel] | None:
    """The kernels, each of which keeps the module alive; or None if the driver cannot build them."""
    bundle = native.build(context.sycl.addressof_ref(), context.device.addressof_ref(), module, len(module), options)
    if not bundle:
        return None
    kernels = {name: native.get_kernel(bundle, name.encode()) for name in names}
    owner = _Owner(context, bundle, list(filter(None, kernels.values())))
    del bundle  # SYCL's objects go before the driver's.
    for kernel in kernels.values():
        kernel.owner = owner
    return kernels if all(kernels.values()) else None


class _Owner:
    """Destroys the driver's objects when it is dropped."""

    def __init__(self, context: Context, bundle: native.Bundle, kernels: Sequence[native.Kernel]) -> None:
        module = native.handle_of_module(bundle)
        handles = [native.handle_of_kernel(kernel) for kernel in kernels]
        destroy = _on_level_zero if context.device.backend.name == "level_zero" else _on_opencl
        weakref.finalize(self, destroy, module, handles).atexit = False


def _on_level_zero(module: c_void_p, kernels: Sequence[c_void_p]) -> None:
    level_zero = ctypes.CDLL("libze_loader.so.1")
    for kernel in kernels:
        level_zero.zeKernelDestroy(kernel)
    level_zero.zeModuleDestroy(module)


def _on_opencl(program: c_void_p, kernels: Sequence[c_void_p]) -> None:
    """Making an object takes a reference, and so does each request for its handle: ours, and dpctl's for a kernel."""
    opencl = ctypes.CDLL("libOpenCL.so.1")
    for kernel in [*kernels] * 2:
        opencl.clReleaseKernel(kernel)
    for _ in range(2 + len(kernels)):
        opencl.clReleaseProgram(program)
