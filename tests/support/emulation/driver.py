"""Puts a stand-in CUDA driver under Triton's own compiler and launcher. A launch queues the kernel's PTX."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.nvidia import driver as nvidia

from tests.support.emulation import instructions, memory, tensor_cores  # noqa: F401 (they register their handlers)
from tests.support.emulation.gpus import GPUS, Fault
from tests.support.emulation.programs import run_kernel
from tests.support.emulation.ptx import Kernel
from tests.support.emulation.streams import current_stream, machine

launched = set()  # of (kernel name, major compute capability), for each kernel that has written something
_kernels = {}  # by function handle
_LAUNCH_FAILED = 719
_STARTS_EARLY = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_INTEGERS = {8: ctypes.c_uint8, 16: ctypes.c_uint16, 32: ctypes.c_uint32, 64: ctypes.c_uint64}


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(ctypes.c_int)),  # each begins with its id
        ("attribute_count", ctypes.c_uint),
    )


def install():
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
        options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"
        subprocess.run([os.environ.get("CC", "cc"), *options, source, "-o", library], check=True)
        cuda = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        for name, hook in {"on_launch": _on_launch, "shared_bytes_of": _shared_bytes_of}.items():
            ctypes.c_void_p.in_dll(cuda, name).value = ctypes.cast(hook, ctypes.c_void_p).value
        triton.knobs.nvidia.libcuda_path = folder
        driver = nvidia.CudaDriver()  # it builds its launcher, and links it against the library
    driver.get_current_stream = lambda gpu: current_stream(gpu).cuda_stream
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_end_hook.add(_on_load)


def _on_load(module, function, name, files, key):
    _kernels[function] = Kernel(Path(files[f"{name}.ptx"]).read_text())


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
def _shared_bytes_of(gpu):
    return GPUS[gpu].shared_memory_per_block_optin


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def _on_launch(config, function, parameters):
    try:
        _queue_launch(config.contents, _kernels[function], parameters)
    except Exception as error:  # it cannot pass through C, so the next wait raises it
        machine.fault = error
        return _LAUNCH_FAILED
    return 0


def _queue_launch(config, kernel, parameters):
    stream, grid, shared_bytes = machine.streams[config.stream], tuple(config.grid), config.shared_bytes
    gpu = stream.device.index
    if config.attribute_count > 1 or (config.attribute_count and config.attributes[0] != _STARTS_EARLY):
        raise Fault(f"{kernel.name}: clusters and cooperative launches are not emulated")
    if config.attribute_count and not kernel.begins_with_a_wait():
        raise Fault(f"{kernel.name}: it may start before earlier kernels end, and does not begin by waiting for them")
    if max(grid[1:]) > 65535:
        raise Fault(f"{kernel.name}: the grid {grid} is larger than CUDA allows")
    arguments = {
        name: _INTEGERS[bits].from_address(parameters[index]).value
        for index, (name, bits, _) in enumerate(kernel.parameters)
    }
    pointers = [arguments[name] for name, _, is_pointer in kernel.parameters if is_pointer and arguments[name]]
    allocations = list(dict.fromkeys(map(memory.allocation_at, pointers)))
    if not all(each and each.gpu in (gpu, None) for each in allocations):
        raise Fault(f"{kernel.name}: an argument is neither on the current GPU nor page-locked")

    def run():
        for allocation in allocations:
            allocation.require_live()
            if allocation.gpu is None and allocation.start not in memory.allocations:
                raise Fault(f"{kernel.name}: its page-locked argument has been freed, and torch may have reused it")
        if run_kernel(kernel, grid, shared_bytes, arguments, allocations, machine.rng):
            launched.add((kernel.name, GPUS[gpu].major))

    machine.queue(stream, run)
