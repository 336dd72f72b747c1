"""Runs a script on a stand-in GPU that executes no kernel, so that the script can time the host's work alone.

python -m tests.support.emulation.idle_gpu SCRIPT [ARGUMENT...]
"""

import ctypes
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.emulation import driver

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def stand_in_for_a_gpu() -> None:
    """Makes every tensor take the CUDA path, at the cost of an ordinary tensor."""
    event, empty = SimpleNamespace(query=lambda: True, synchronize=lambda: None), torch.empty
    torch.Tensor.is_cuda, torch.Tensor.pin_memory = True, torch.Tensor.clone
    torch.empty = lambda *shape, pin_memory=False, **options: (torch.zeros if pin_memory else empty)(*shape, **options)
    torch.cuda.current_stream = partial(SimpleNamespace, record_event=lambda: event)
    torch.cuda.current_device, torch.cuda.get_device_capability = lambda: 0, lambda device: (9, 0)
    # Torch keeps a GPU's freed memory for the next tensor. These make malloc do so too, and not unmap it every step.
    for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 1 << 30)):
        ctypes.CDLL(None).mallopt(option, value)
    driver.install()
    driver._queue_launch = lambda *arguments: None


if __name__ == "__main__":
    stand_in_for_a_gpu()
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
