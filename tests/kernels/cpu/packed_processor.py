"""Prints the assembly of the kernels for quantised weights on another processor, and checks them on this one.

For the check, each instruction that is particular to a processor is replaced by plain IR that follows its manual.

usage: python -m tests.kernels.cpu.packed_processor TRIPLE CPU FEATURES
"""

import sys
from functools import partial, reduce

from llvmlite import binding, ir
from numba import config

I8, I16, I32, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
NAMES = ("int4", "int4-zeros", "int8", "nf4")


def _lanes(builder, value, element):
    def bits(kind):
        return 32 if kind == F32 else kind.width

    return builder.bitcast(value, ir.VectorType(element, value.type.count * bits(value.type.element) // bits(element)))


def _dot(element, first_is_signed, builder, result, *arguments):
    """Sums adjacent products into each lane of the result. A third argument comes first, and is added."""
    *start, a, b = arguments
    a, b = _lanes(builder, a, element), _lanes(builder, b, element)
    wide, terms = ir.VectorType(result.element, a.type.count), a.type.count // result.count
    products = builder.mul((builder.sext if first_is_signed else builder.zext)(a, wide), builder.sext(b, wide))
    picks = (ir.VectorType(I32, result.count)(list(range(first, wide.count, terms))) for first in range(terms))
    return reduce(builder.add, [*start, *(builder.shuffle_vector(products, products, pick) for pick in picks)])


def _look_up(size, builder, result, *arguments):
    """Each lane picks from the `size` entries of the table that lie beside it. The indices come last."""
    *parts, indices = arguments
    entries = [builder.extract_element(part, I32(lane)) for part in parts for lane in range(part.type.count)]
    table, values = ir.VectorType(result.element, len(entries))(None), result(None)
    for lane, entry in enumerate(entries):
        table = builder.insert_element(table, entry, I32(lane))
    for lane in range(result.count):
        index = builder.extract_element(indices, I32(lane))
        index = builder.add(builder.and_(index, index.type(size - 1)), index.type(lane // size * size))
        values = builder.insert_element(values, builder.extract_element(table, index), I32(lane))
    return values


PLAIN = {
    "llvm.x86.avx512.vpdpbusd.256": partial(_dot, I8, False),
    "llvm.x86.avx512.vpdpbusd.512": partial(_dot, I8, False),
    "llvm.x86.avx2.pmadd.ub.sw": partial(_dot, I8, False),
    "llvm.x86.avx512.pmaddubs.w.512": partial(_dot, I8, False),
    "llvm.x86.avx2.pmadd.wd": partial(_dot, I16, True),
    "llvm.x86.avx512.pmaddw.d.512": partial(_dot, I16, True),
    "llvm.aarch64.neon.sdot.v4i32.v16i8": partial(_dot, I8, True),
    "llvm.x86.avx2.pshuf.b": partial(_look_up, 16),
    "llvm.x86.avx512.pshuf.b.512": partial(_look_up, 16),
    "llvm.x86.avx512.permvar.sf.512": partial(_look_up, 16),
    "llvm.x86.avx512.permvar.qi.512": partial(_look_up, 64),
    "llvm.aarch64.neon.tbl1.v16i8": partial(_look_up, 16),
    "llvm.aarch64.neon.tbl4.v16i8": partial(_look_up, 64),
}


def _call_plain(builder, name, result, *arguments):
    function = builder.module.globals.get(f"plain.{name}")
    if function is None:
        signature = ir.FunctionType(result, [each.type for each in arguments])
        function = ir.Function(builder.module, signature, f"plain.{name}")
        body = ir.IRBuilder(function.append_basic_block())
        body.ret(PLAIN[name](body, result, *function.args))
    return builder.call(function, arguments)


def main(triple, cpu, features):
    config.CPU_FEATURES = features
    from lora_cache.kernels.cpu import vectors

    config.CPU_FEATURES = None
    from lora_cache.kernels.cpu import packed, packed_arithmetic, packed_tables
    from tests.kernels.cpu.packed_cases import CASES, check_functions, example_matrix

    cases = [(name, in_integers) for name, in_integers in CASES if name in NAMES and (in_integers or name == "nf4")]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)
    vectors._FEATURE_LIST = binding.get_host_cpu_features().flatten()
    for name, in_integers in cases:
        module = packed.write_module(example_matrix(name).packing, in_integers)
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(machine.emit_assembly(module))

    packed_arithmetic.call_llvm = packed_tables.call_llvm = _call_plain
    ir.IRBuilder.asm = lambda builder, kind, text, constraints, arguments, **_: arguments[0]
    for case in cases:
        check_functions(*case)


if __name__ == "__main__":
    main(*sys.argv[1:])
