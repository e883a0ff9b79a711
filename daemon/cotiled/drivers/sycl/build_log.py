"""Asks the driver why it cannot build a module. dpctl drops that, so the module is built again without it."""

import ctypes
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

from cotile_proto.text import printable
from cotiled.drivers.sycl import native
from cotiled.drivers.sycl.context import Context

_LONGEST = 4000
_CL_PROGRAM_BUILD_LOG = 0x1183
_ZE_STRUCTURE_TYPE_MODULE_DESC = 0x1B
_ZE_RESULTS = {0x70000003: "out of device memory, as for a kernel with too much local memory"}


class _ModuleDescription(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("next", c_void_p),
        ("format", c_int),
        ("size", c_size_t),
        ("module", c_char_p),
        ("options", c_char_p),
        ("constants", c_void_p),
    )


def build_log(context: Context, module: bytes, options: bytes) -> str:
    """The log, or nothing where the runtime has no way to it."""
    with suppress(OSError, AttributeError):
        handles = native.handle_of_context(context.sycl), native.handle_of_device(context.device)
        ask = _from_level_zero if context.device.backend.name == "level_zero" else _from_opencl
        log = ask(*handles, module, options).decode(errors="replace")
        return printable(log.strip()[:_LONGEST], keep="\n\t")
    return ""


def _from_opencl(context: c_void_p, device: c_void_p, module: bytes, options: bytes) -> bytes:
    opencl, size = ctypes.CDLL("libOpenCL.so.1"), c_size_t()
    opencl.clCreateProgramWithIL.restype = c_void_p
    if not (program := c_void_p(opencl.clCreateProgramWithIL(context, module, c_size_t(len(module)), None))):
        return b""
    opencl.clBuildProgram(program, 1, byref(device), options, None, None)
    opencl.clGetProgramBuildInfo(program, device, _CL_PROGRAM_BUILD_LOG, c_size_t(0), None, byref(size))
    log = ctypes.create_string_buffer(size.value + 1)
    opencl.clGetProgramBuildInfo(program, device, _CL_PROGRAM_BUILD_LOG, size, log, None)
    opencl.clReleaseProgram(program)
    return log.value


def _from_level_zero(context: c_void_p, device: c_void_p, module: bytes, options: bytes) -> bytes:
    level_zero, built, handle, size = ctypes.CDLL("libze_loader.so.1"), c_void_p(), c_void_p(), c_size_t()
    description = _ModuleDescription(_ZE_STRUCTURE_TYPE_MODULE_DESC, size=len(module), module=module, options=options)
    result = level_zero.zeModuleCreate(context, device, byref(description), byref(built), byref(handle))
    if built:
        level_zero.zeModuleDestroy(built)
    verdict = f"zeModuleCreate: {_ZE_RESULTS.get(result, hex(result))}".encode() if result else b""
    if not handle:
        return verdict
    level_zero.zeModuleBuildLogGetString(handle, byref(size), None)
    log = ctypes.create_string_buffer(size.value + 1)
    level_zero.zeModuleBuildLogGetString(handle, byref(size), log)
    level_zero.zeModuleBuildLogDestroy(handle)
    return log.value.strip() or verdict
