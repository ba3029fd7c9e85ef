"""A vector of float32 lanes for Numba kernels.

Numba vectorizes a loop only when it can prove that safe, and never keeps an array in registers. These intrinsics emit
LLVM vectors, which LLVM splits into the registers that the CPU has.

Offsets count elements from the start of an array, and nothing is bounds-checked. Numba has no half-precision arrays,
so bfloat16 is viewed as `uint16` and float16 as `int16`. An `int32` is a pair of bfloat16 values, which stays packed in
its lane for `multiply_add`.

An `@intrinsic` function receives Numba's typing context and the *types* of its arguments. It returns its signature and
a function that emits its LLVM IR. Kernels call it without the first parameter.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

F32 = ir.FloatType()
I32 = ir.IntType(32)
FMA_FLAGS = ("contract",)  # LLVM may fuse a multiplication and an addition.
VIEW_DTYPES = {torch.float32: torch.float32, torch.bfloat16: torch.uint16, torch.float16: torch.int16}
LLVM_ELEMENT_TYPES = {types.float32: F32, types.int32: F32, types.uint16: ir.IntType(16), types.int16: ir.HalfType()}
CPU_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))  # Of Numba's compilation target.
CACHE_LINE_BYTES = 64
LANES = 16  # The default vector length: one AVX-512 register, or two AVX2 registers.

jit_kernel = numba.njit(parallel=True, cache=True, error_model="numpy", no_cfunc_wrapper=True)
jit_inline = numba.njit(forceinline=True, error_model="numpy", no_cfunc_wrapper=True, no_cpython_wrapper=True)


def jit_specialized_kernel(*constants: object) -> Callable[[Callable[..., None]], Any]:
    """Return a `jit_kernel` decorator for a closure over `constants`.

    The constants are appended to the function's name, by which Numba distinguishes machine code and cache files.
    """

    def decorate(function: Callable[..., None]) -> Any:
        function.__qualname__ += "".join(f"_{constant}" for constant in constants)
        return jit_kernel(function)

    return decorate


def view_as_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a NumPy view of `tensor` with the element type that `load` and `store` expect for its dtype."""
    return tensor.view(VIEW_DTYPES[tensor.dtype]).numpy()


def view_as_pairs(tensor: torch.Tensor) -> np.ndarray:
    """Return an int32 NumPy view of a bfloat16 `tensor`, whose elements are the pairs that `multiply_add` takes."""
    return tensor.view(torch.int32).numpy()


def allocate_aligned_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate an uninitialized tensor that starts on a cache line.

    NumPy allocates the memory because, unlike torch, it requests huge pages from Linux.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return torch.from_numpy(buffer[start : start + byte_count]).view(dtype).view(shape)


class Vector(types.Type):
    """The Numba type of a vector of `lane_count` float32 values."""

    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        super().__init__(f"Vector{lane_count}")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    """The representation of a `Vector` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: Vector) -> None:
        super().__init__(manager, vector_type, ir.VectorType(F32, vector_type.lane_count))


def _emit_element_pointer(context: Any, builder: Any, signature: Any, args: Any, pointee_type: Any) -> Any:
    """Emit a pointer to `pointee_type` at element `args[1]` of the array `args[0]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), pointee_type.as_pointer())


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    """Emit a call of the LLVM intrinsic `name` on `args`, with the fast-math `flags`."""
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args, fastmath=flags)


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, lane_count: int) -> Any:
    """Emit a vector of `lane_count` float32 copies of the scalar `value`. A vector is returned unchanged."""
    if isinstance(value_type, Vector):
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    vector = builder.insert_element(ir.VectorType(F32, lane_count)(None), scalar, I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, lane_count)(None))


@intrinsic(prefer_literal=True)
def zeros(_: Any, lane_count: Any) -> Any:
    """Return a vector of `lane_count` zeros. `lane_count` must be a compile-time constant."""
    vector_type = Vector(lane_count.literal_value)
    return vector_type(lane_count), lambda context, *_: context.get_value_type(vector_type)(None)


@intrinsic
def get_lane_count(_: Any, vector: Any) -> Any:
    """Return the number of lanes of `vector`."""
    return types.intp(vector), lambda context, *_: context.get_constant(types.intp, vector.lane_count)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Load a float32 vector from `array` at `offset`. `lanes` is a constant length, or a vector of that length."""
    lane_count = lanes.lane_count if isinstance(lanes, Vector) else lanes.literal_value
    float_vector = ir.VectorType(F32, lane_count)
    int_vector = ir.VectorType(I32, lane_count)
    stored_vector = ir.VectorType(LLVM_ELEMENT_TYPES[array.dtype], lane_count)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_emit_element_pointer(context, builder, signature, args, stored_vector), align=2)
        if array.dtype == types.uint16:  # A bfloat16 is the upper half of a float32.
            return builder.bitcast(builder.shl(builder.zext(value, int_vector), int_vector(16)), float_vector)
        return builder.fpext(value, float_vector)

    return Vector(lane_count)(array, types.intp, lanes), emit_ir


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` into `array` at `offset`, rounded to the precision of the array."""
    int_vector = ir.VectorType(I32, vector.lane_count)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[2]
        if array.dtype == types.int16:
            value = builder.fptrunc(value, ir.VectorType(ir.HalfType(), vector.lane_count))
        elif array.dtype == types.uint16:  # Round to the nearest bfloat16, with ties to even.
            bits = builder.bitcast(value, int_vector)
            is_odd = builder.and_(builder.lshr(bits, int_vector(16)), int_vector(1))
            bits = builder.lshr(builder.add(builder.add(bits, int_vector(0x7FFF)), is_odd), int_vector(16))
            value = builder.trunc(bits, ir.VectorType(ir.IntType(16), vector.lane_count))
        builder.store(value, _emit_element_pointer(context, builder, signature, args, value.type), align=2)

    return types.void(array, types.intp, vector), emit_ir


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line of `array` at `offset` into L2. An offset past the end of the array is harmless."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_element_pointer(context, builder, signature, args, ir.IntType(8))
        # The constants select a read, locality level 2 and the data cache.
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return types.void(array, types.intp), emit_ir


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, added in any order."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.lane_count}f32"
        return _emit_call(builder, name, F32, F32(-0.0), args[0], flags=("reassoc",))

    return types.float32(vector), emit_ir


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the maximum of the lanes of `vector`. The result is unspecified if a lane is NaN."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fmax.v{vector.lane_count}f32"
        return _emit_call(builder, name, F32, args[0], flags=("nnan",))

    return types.float32(vector), emit_ir


@intrinsic
def multiply_add(_: Any, accumulator: Any, vector: Any, factor: Any) -> Any:
    """Return `accumulator` + `vector` · `factor` for a scalar `factor`.

    If `factor` is an int32, it and each lane of `vector` are pairs of bfloat16 values, and each lane accumulates
    their dot product. That requires AVX-512 BF16.
    """
    lane_count = accumulator.lane_count

    def emit_float_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = _emit_broadcast(context, builder, args[2], factor, lane_count)
        return builder.fadd(args[0], builder.fmul(args[1], factors, flags=FMA_FLAGS), flags=FMA_FLAGS)

    def emit_pair_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int_vector = ir.VectorType(I32, 16)
        factors = _emit_broadcast(context, builder, builder.bitcast(args[2], F32), types.float32, 16)
        registers = []
        for start in range(0, lane_count, 16):  # The instruction takes one 512-bit register.
            lane_indices = int_vector(list(range(start, start + 16)))
            sums = builder.shuffle_vector(args[0], args[0], lane_indices)
            pairs = builder.shuffle_vector(args[1], args[1], lane_indices)
            operands = [builder.bitcast(operand, int_vector) for operand in (pairs, factors)]
            registers.append(_emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *operands))
        return _emit_concatenation(builder, registers)

    return accumulator(accumulator, vector, factor), emit_pair_ir if factor == types.int32 else emit_float_ir


def _emit_concatenation(builder: Any, vectors: list[Any]) -> Any:
    """Emit one vector with the lanes of `vectors`, which have equal lengths and whose count is a power of two."""
    while len(vectors) > 1:
        lane_count = 2 * vectors[0].type.count
        lane_indices = ir.VectorType(I32, lane_count)(list(range(lane_count)))
        neighbors = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.shuffle_vector(low, high, lane_indices) for low, high in neighbors]
    return vectors[0]


def _create_binary_intrinsic(emit_operation: Callable[[Any, Any, Any], Any]) -> Any:
    """Create an intrinsic that applies `emit_operation(builder, a, b)` to two vectors, or to a vector and a scalar."""

    @intrinsic
    def apply_operation(_: Any, left: Any, right: Any) -> Any:
        vector_type = left if isinstance(left, Vector) else right

        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a = _emit_broadcast(context, builder, args[0], signature.args[0], vector_type.lane_count)
            b = _emit_broadcast(context, builder, args[1], signature.args[1], vector_type.lane_count)
            return emit_operation(builder, a, b)

        return vector_type(left, right), emit_ir

    return apply_operation


def _overload_operators(operators: tuple[Any, ...], instruction: str) -> None:
    """Overload the Python `operators` for `Vector` operands with the LLVM `instruction`."""
    operation = _create_binary_intrinsic(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=FMA_FLAGS))

    # Numba requires the same signature as the lambda's, so there are no annotations.
    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return (lambda a, b: operation(a, b)) if isinstance(a, Vector) or isinstance(b, Vector) else None

    for python_operator in operators:
        overload(python_operator)(select_implementation)


_overload_operators((operator.add, operator.iadd), "fadd")
_overload_operators((operator.sub, operator.isub), "fsub")
_overload_operators((operator.mul, operator.imul), "fmul")
_overload_operators((operator.truediv,), "fdiv")

# Both propagate a NaN in the left operand, so that an earlier overflow is still detected.
maximum = _create_binary_intrinsic(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
minimum = _create_binary_intrinsic(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))


@intrinsic
def _round_lanes(_: Any, vector: Any) -> Any:
    """Round each lane of `vector` to the nearest integer."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_call(builder, f"llvm.rint.v{vector.lane_count}f32", args[0].type, args[0])

    return vector(vector), emit_ir


@intrinsic
def _compute_power_of_two(_: Any, vector: Any) -> Any:
    """Return 2^n for each integer lane n of `vector`, by writing n into the exponent field of a float32."""
    int_vector = ir.VectorType(I32, vector.lane_count)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        biased_exponent = builder.add(builder.fptosi(args[0], int_vector), int_vector(127))
        return builder.bitcast(builder.shl(biased_exponent, int_vector(23)), args[0].type)

    return vector(vector), emit_ir


@jit_inline
def exp(x: Any) -> Any:
    """Return e^x for each lane of `x`, with a relative error of a few parts in 10⁷, and exactly 1 at 0.

    `x` is clamped to ±60, so that later products do not become denormal numbers, which are slow.
    """
    x = minimum(maximum(x, -60.0), 60.0)
    n = _round_lanes(x * 1.4426950408889634)  # x = n·ln 2 + r
    r = x - n * 0.6931471805599453
    taylor_series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return taylor_series * _compute_power_of_two(n)
