"""Measures this machine's peak arithmetic and memory bandwidth, and derives the throughput that they allow."""

import argparse
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from servers import DEFAULT_MODEL

from lora_cache.machine import usable_cores
from lora_cache.models.checkpoint import read_spec
from lora_cache.models.spec import ModelSpec
from server.bench.workloads import BATCH_WORKLOADS, RANK, Load, batch_adapters

_FEATURES = binding.get_host_cpu_features()
_LANES = 16 if _FEATURES.get("avx512f") else 8 if _FEATURES.get("avx") else 4
_VECTOR = ir.VectorType(ir.FloatType(), _LANES)
# This many independent sums hide an FMA's latency, and still fit in the registers.
_SUMS = 12 if _LANES == 8 else 20
_SWEEP_BYTES = 2**30  # This is far larger than any CPU cache.
_VALUE_BYTES = 2


@dataclass(frozen=True)
class Hardware:
    cpu: str
    cores: int
    flops: float
    bytes_per_second: float

    def limit(self, spec: ModelSpec, adapters: Sequence[int | None], load: Load) -> float:
        """Returns the output tokens a second of an ideal server.

        Its prefill and each of its decode steps take only the longer of their arithmetic time and their memory time.
        In a mixture, all of a step's tokens are taken to choose the same experts, which reads the least.
        """
        requests, head_values = len(adapters), spec.head.inputs * spec.head.outputs
        layer_values, lora_values = token_values(spec), token_values(spec, RANK)
        values_per_position = requests * layer_values + sum(each is not None for each in adapters) * lora_values
        values_read = layer_values + head_values + len(set(adapters) - {None}) * lora_values
        attention_values = 2 * len(spec.layers) * spec.query_heads * spec.head_size

        def step_seconds(first: int, count: int) -> float:
            attended = sum(range(first + 1, first + count + 1))
            multiply_adds = count * values_per_position + requests * (head_values + attended * attention_values)
            read_bytes = _VALUE_BYTES * (values_read + requests * first * spec.kv_values_per_token)
            return max(2 * multiply_adds / self.flops, read_bytes / self.bytes_per_second)

        decoded = range(load.prompt_tokens, load.prompt_tokens + load.output_tokens - 1)
        seconds = step_seconds(0, load.prompt_tokens) + sum(step_seconds(position, 1) for position in decoded)
        return requests * load.output_tokens / seconds


def token_values(spec: ModelSpec, rank: int = 0) -> int:
    """Returns how many of the layers' weights one token reads or, with a rank, how many of a random adapter's."""
    modules = [module for module in spec.layer_modules if not module.mixture_part]
    for mixture in spec.mixtures:
        modules += [module for expert in mixture.experts[: mixture.active] for module in (expert.fused_up, expert.down)]
    if rank:
        return rank * sum(module.inputs + module.outputs for module in modules)
    return sum(module.inputs * module.outputs for module in (*modules, *(each.router for each in spec.mixtures)))


def measure_hardware() -> Hardware:
    """Takes the best of many short trials on all usable cores, since noise can only make a trial slower."""
    cores, rounds = usable_cores(), 20_000_000
    parts = np.split(np.ones(_SWEEP_BYTES // 4 // cores * cores, np.float32), cores)

    def best_seconds(work: Callable[[np.ndarray], object]) -> float:
        def trial() -> float:
            start = time.perf_counter()
            list(threads.map(work, parts))
            return time.perf_counter() - start

        return min(trial() for _ in range(10))

    with ThreadPoolExecutor(cores) as threads:
        multiply = _probe(_SUMS, reads=False)
        flops = cores * rounds * _SUMS * _LANES * 2 / best_seconds(lambda part: multiply(part.ctypes.data, rounds))
        bandwidths = []
        # Some processors need several streams to keep their memory busy, and some are slowed by them.
        for streams in (2, 4, 8):
            # An odd length keeps the streams out of each other's cache sets.
            read, vectors = _probe(streams, reads=True), (len(parts[0]) // _LANES // streams - 1024) | 1
            seconds = best_seconds(lambda part, read=read, vectors=vectors: read(part.ctypes.data, vectors))
            bandwidths.append(cores * streams * vectors * _LANES * 4 / seconds)
    return Hardware(f"{binding.get_host_cpu_name()}, {32 * _LANES}-bit vectors", cores, flops, max(bandwidths))


def _probe(sums: int, *, reads: bool) -> Callable[[int, int], None]:
    """Compiles a loop that updates `sums` vectors `count` times.

    With `reads`, each vector adds up its own stream of memory. Otherwise each update is an FMA on registers.
    """

    def emit(context, builder, signature, arguments):
        address, count = arguments
        memory = builder.inttoptr(address, _VECTOR.as_pointer())
        fma_type = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fma = cgutils.get_or_insert_function(builder.module, fma_type, f"llvm.fmuladd.v{_LANES}f32")
        # The sums are loaded and stored, so that the compiler can neither merge them nor drop them.
        places = [builder.gep(memory, [count.type(index)]) for index in range(sums)]
        totals = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
        half = _VECTOR([0.5] * _LANES)
        with cgutils.for_range(builder, count) as loop:
            for index, total in enumerate(totals):
                if reads:
                    offset = builder.add(builder.mul(count, count.type(index)), loop.index)
                    advanced = builder.fadd(builder.load(total), builder.load(builder.gep(memory, [offset]), align=4))
                else:
                    advanced = builder.call(fma, [builder.load(total), half, half])
                builder.store(advanced, total)
        for total, place in zip(totals, places, strict=True):
            builder.store(builder.load(total), place, align=4)

    @intrinsic
    def loop(typing_context, address, count):
        return numba.void(numba.int64, numba.int64), emit

    return numba.njit("void(int64, int64)", nogil=True)(lambda address, count: loop(address, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--assume", nargs=2, type=float, metavar=("GFLOP/S", "GB/S"), help="instead of measuring")
    options = parser.parse_args()
    spec, load = read_spec(options.model), Load()
    hardware = Hardware("", 0, *(1e9 * each for each in options.assume)) if options.assume else measure_hardware()
    print(f"At {hardware.flops / 1e9:.0f} GFLOP/s and {hardware.bytes_per_second / 1e9:.1f} GB/s, the most tokens/s:")
    for workload in BATCH_WORKLOADS:
        print(f"  {workload:12} {hardware.limit(spec, batch_adapters(workload, load.users), load):6.0f}")


if __name__ == "__main__":
    main()
