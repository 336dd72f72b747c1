"""Adds to Numba what the kernels need: atomics, and pointers that widen 16-bit floats as they load them."""

import operator
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

F = TypeVar("F", bound=Callable[..., Any])

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_STORED_AS = {"float32": F32, "float16": ir.HalfType(), "bfloat16": I16, "int8": I8, "int64": I64}
# Numba has no 16-bit floats, so an array of one of these types stands for the dtype of the weights.
MARKERS = {"float32": np.float32, "float16": np.int16, "bfloat16": np.uint16}

f32 = np.float32


def kernel(function: F) -> F:
    """Compiles a function that only other kernels call.

    Its fast-math flags still let NaN propagate, because the engine relies on that.
    """
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(F, numba.njit(fastmath={"contract", "reassoc", "nsz"}, **options)(function))


def instruction(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a Numba intrinsic from a function that writes LLVM IR.

    `definition(*argument_types)` returns the result's type and a function `emit(builder, *arguments)`.
    """

    def typed(_: Any, *argument_types: Any) -> Any:
        result_type, emit = definition(*argument_types)

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            result = emit(builder, *cgutils.unpack_tuple(builder, packed[0], len(argument_types)))
            return context.get_dummy_value() if result_type is types.void else result

        return result_type(types.StarArgTuple.from_types(argument_types)), generate

    typed.__name__ = definition.__name__
    return cast(Callable[..., Any], intrinsic(typed))


class Pointer(Protocol):
    """A pointer inside a kernel.

    `p[i]` reads or writes an int64, or a float32 whatever other type is stored. `p + n` skips n values.
    """

    def __getitem__(self, index: int) -> Any: ...
    def __setitem__(self, index: int, value: Any) -> None: ...
    def __add__(self, count: int) -> "Pointer": ...


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, _STORED_AS[pointer.element].as_pointer())


def _pointer_to(element: str) -> Any:
    return PointerType(element), lambda builder, address, *_: builder.inttoptr(
        address, _STORED_AS[element].as_pointer()
    )


floats = instruction(lambda address: _pointer_to("float32"))
bfloats = instruction(lambda address: _pointer_to("bfloat16"))
codes = instruction(lambda address: _pointer_to("int8"))
integers = instruction(lambda address: _pointer_to("int64"))
address_of = instruction(lambda pointer: (types.int64, lambda builder, value: builder.ptrtoint(value, I64)))


@instruction
def stored(address: Any, like: Any) -> Any:
    """Makes a pointer to values in the weights' dtype. `like` is such a pointer, or an array of a type in MARKERS."""
    if isinstance(like, PointerType):
        return _pointer_to(like.element)
    return _pointer_to(next(name for name, marker in MARKERS.items() if numba.from_dtype(marker) == like.dtype))


def call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **options)


def load_widened(builder: Any, pointer: Any, lanes: int | None = None) -> Any:
    """Loads the value at `pointer`, or a vector of `lanes` values, and widens int8 and 16-bit floats to float32."""

    def shaped(scalar: Any) -> Any:
        return scalar if lanes is None else ir.VectorType(scalar, lanes)

    element = pointer.type.pointee
    value = builder.load(builder.bitcast(pointer, shaped(element).as_pointer()), align=1)
    if element == I8:
        return builder.sitofp(value, shaped(F32))
    if element == I16:
        sixteen = shaped(I32)(16 if lanes is None else [16] * lanes)
        return builder.bitcast(builder.shl(builder.zext(value, shaped(I32)), sixteen), shaped(F32))
    return value if element in (F32, I64) else builder.fpext(value, shaped(F32))


def emit_prefetch(builder: Any, pointer: Any, *, level: int = 2) -> None:
    """Asks for the line at `pointer` to be brought into the cache of this level."""
    byte = builder.bitcast(pointer, I8.as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), byte, I32(0), I32(4 - level), I32(1))


@instruction
def _advance(pointer: Any, count: Any) -> Any:
    return pointer, lambda builder, base, offset: builder.gep(base, [offset])


@instruction
def _load(pointer: Any) -> Any:
    return types.int64 if pointer.element == "int64" else types.float32, load_widened


@instruction
def _store(pointer: Any, value_type: Any) -> Any:
    assert value_type == (types.int64 if pointer.element == "int64" else types.float32), value_type

    def emit(builder: Any, address: Any, value: Any) -> None:
        if pointer.element == "bfloat16":  # This rounds to nearest, with ties to even.
            bits = builder.bitcast(value, I32)
            rounding = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
            value = builder.trunc(builder.lshr(builder.add(bits, rounding), I32(16)), I16)
        elif pointer.element == "float16":
            value = builder.fptrunc(value, ir.HalfType())
        elif pointer.element == "int8":  # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
            value = builder.trunc(builder.bitcast(builder.fadd(value, F32(1.5 * 2**23)), I32), I8)
        builder.store(value, address)

    return types.void, emit


def _overload_for_pointers(operation: Any, implementation: Callable[..., Any]) -> None:
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    overload(operation, jit_options=options, strict=False)(
        lambda pointer, *_: implementation if isinstance(pointer, PointerType) else None
    )


_overload_for_pointers(operator.add, lambda pointer, count: _advance(pointer, count))
_overload_for_pointers(operator.getitem, lambda pointer, index: _load(_advance(pointer, index)))
_overload_for_pointers(operator.setitem, lambda pointer, index, value: _store(_advance(pointer, index), value))


@instruction
def fetch_and_add(counter: Any, amount: Any) -> Any:
    return types.int64, lambda builder, pointer, value: builder.atomic_rmw("add", pointer, value, "acq_rel")


@instruction
def load_shared(counter: Any) -> Any:
    return types.int64, lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8)


@instruction
def call_address(*_: Any) -> Any:
    """Calls the machine code at the first argument with the others, which are all int64."""

    def emit(builder: Any, address: Any, *arguments: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)

    return types.void, emit


@instruction
def yield_core() -> Any:
    return types.void, lambda builder: call_llvm(builder, "sched_yield", I32)
