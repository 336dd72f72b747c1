"""Builds the kernels with another processor's vectors, checks them on this one, and prints the other's assembly.

usage: python -m tests.kernels.cpu.other_processor TRIPLE CPU FEATURES
"""

import re
import sys

import torch
from llvmlite import binding
from numba import config


def main(triple, cpu, features):
    config.CPU_FEATURES = features
    from lora_cache.kernels.cpu import vectors

    config.CPU_FEATURES = None  # LLVM splits or joins the vectors to suit this processor
    from lora_cache.kernels.cpu.backend import CpuKernels
    from lora_cache.kernels.cpu.program import finish_row, run_attention, run_product
    from tests.support.kernel_cases import SPECS, Rig, feature_requests

    for spec in SPECS.values():
        Rig(CpuKernels, spec, torch.bfloat16).check(feature_requests(spec))

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)
    print(f"lanes: {vectors.LANES}")
    for function in (run_product, run_attention, finish_row):
        for source in function.inspect_llvm().values():
            module = binding.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", source))
            module.triple, module.data_layout = triple, str(machine.target_data)
            print(machine.emit_assembly(module))


if __name__ == "__main__":
    main(*sys.argv[1:])
