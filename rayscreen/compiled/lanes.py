"""Short vectors for numba, in LLVM's own portable type, for loops that it cannot vectorise unaided.

A `Lanes` value is one cache line of numbers. LLVM keeps it in as many registers as the processor
needs: one with AVX-512, two with AVX2, four with Neon. Operators work lane by lane, and a scalar
stands for the same value in every lane.
"""

import operator
from collections.abc import Callable, Iterable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # its own annotations do not fit how intrinsics are called

LINE_BYTES = 64
SQUARE = 8
_INDEX = ir.IntType(32)


@cache
def lane_count(dtype: Any) -> int:
    return LINE_BYTES // np.dtype(dtype).itemsize


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype, self.count = dtype, count or 8 * LINE_BYTES // dtype.bitwidth
        super().__init__(f"{dtype}x{self.count}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def spread(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, count)(None))


def shuffled(builder: Any, first: Any, second: Any, picks: Iterable[int]) -> Any:
    """A vector of these entries of the two, which are numbered in a row."""
    chosen = list(picks)
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(chosen))(chosen))


def _convert(context: Any, builder: Any, value: Any, given: Any, wanted: Lanes) -> Any:
    if not isinstance(given, Lanes):
        return spread(builder, context.cast(builder, value, given, wanted.dtype), wanted.count)
    return value if given == wanted else builder.fpext(value, context.get_value_type(wanted))


def _call(builder: Any, name: str, lanes: Lanes, result: Any, *arguments: Any) -> Any:
    """One of LLVM's functions, whose names spell their vector type in place of the braces."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    name = name.format(f"v{lanes.count}f{lanes.dtype.bitwidth}")
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _define(function: Callable[..., Any], build: Callable[..., Any]) -> None:
    """Teach numba a function of two operands. One may be a scalar."""

    def infer(left: Any, right: Any) -> Any:
        return next((each for each in (left, right) if isinstance(each, Lanes)), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return build(
            builder, *(_convert(context, builder, *p, signature.return_type) for p in pairs)
        )

    type_callable(function)(lambda _: infer)
    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *operands)(generate)


# Without flags of their own they would get numba's, and reordered sums no longer fit the registers.
_add, _subtract, _multiply = (
    partial(build, flags=("contract",))
    for build in (ir.IRBuilder.fadd, ir.IRBuilder.fsub, ir.IRBuilder.fmul)
)
_define(operator.add, _add)
_define(operator.sub, _subtract)
_define(operator.mul, _multiply)


@type_callable(abs)
def _abs_type(_: Any) -> Any:
    return lambda value: value if isinstance(value, Lanes) else None


@lower_builtin(abs, Lanes)
def _abs(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return _call(builder, "llvm.fabs.{}", signature.return_type, arguments[0].type, *arguments)


@intrinsic
def root(_: Any, lanes: Any) -> Any:
    """The square root of each lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "llvm.sqrt.{}", lanes, arguments[0].type, *arguments)

    return lanes(lanes), generate


@intrinsic
def any_below(_: Any, several: Any, limits: Any) -> Any:
    """Whether, in a tuple of lanes, any is below its scalar in the tuple `limits`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = several.dtype
        flags = [
            builder.fcmp_ordered("<", value, _convert(context, builder, limit, limits.dtype, lanes))
            for value, limit in zip(
                *map(partial(cgutils.unpack_tuple, builder), arguments), strict=True
            )
        ]
        bits = builder.bitcast(reduce(builder.or_, flags), ir.IntType(lanes.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(several, limits), generate


def _address(context: Any, builder: Any, kinds: Any, values: Any, lanes: Lanes) -> tuple[Any, Any]:
    """A pointer to the lanes at array[index], and how many entries are left in that row."""
    array, index = context.make_array(kinds[0])(context, builder, values[0]), values[1]
    parts = zip(cgutils.unpack_tuple(builder, index), kinds[1], strict=True)
    indices = [context.cast(builder, *part, types.intp) for part in parts]
    pointer = cgutils.get_item_pointer(context, builder, kinds[0], array, indices)
    left = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], indices[-1])
    return builder.bitcast(pointer, context.get_value_type(lanes).as_pointer()), left


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The lanes from array[index] on, along the last axis, which must hold that many more."""
    lanes = Lanes(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _address(context, builder, signature.args, arguments, lanes)[0], align=1
        )

    return lanes(array, index), generate


@intrinsic
def load_until(_: Any, array: Any, index: Any, stop: Any) -> Any:
    """As `load`, but with zeros from the column `stop` on, where the array may end."""
    lanes = Lanes(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, _ = _address(context, builder, signature.args, arguments, lanes)
        left = builder.sub(arguments[2], cgutils.unpack_tuple(builder, arguments[1])[-1])
        kind = context.get_value_type(lanes)
        value = cgutils.alloca_once(builder, kind)
        fits = builder.icmp_signed(">=", left, left.type(lanes.count))
        with builder.if_else(fits, likely=True) as (whole, ragged):
            with whole:
                builder.store(builder.load(pointer, align=1), value)
            with ragged:
                limit = spread(builder, builder.trunc(left, _INDEX), lanes.count)
                mask = builder.icmp_signed("<", limit.type([*range(lanes.count)]), limit)
                given = pointer, _INDEX(1), mask, kind(None)
                builder.store(_call(builder, "llvm.masked.load.{}.p0", lanes, kind, *given), value)
        return builder.load(value)

    return lanes(array, index, stop), generate


@intrinsic
def each(_: Any, array: Any, index: Any) -> Any:
    """array[index] in every lane."""
    lanes = Lanes(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, _ = _address(context, builder, signature.args, arguments, lanes)
        element = context.get_value_type(lanes.dtype)
        return spread(
            builder, builder.load(builder.bitcast(pointer, element.as_pointer())), lanes.count
        )

    return lanes(array, index), generate


@intrinsic
def put(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, _ = _address(context, builder, signature.args, arguments, lanes)
        builder.store(arguments[2], pointer, align=1)
        return context.get_dummy_value()

    return types.none(array, index, lanes), generate


def _writer(adds: bool) -> Any:
    def write_at(builder: Any, pointer: Any, new: Any) -> None:
        builder.store(
            builder.fadd(builder.load(pointer, align=1), new) if adds else new, pointer, align=1
        )

    def write(_: Any, array: Any, index: Any, value: Any) -> Any:
        lanes = Lanes(array.dtype, value.count)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer, left = _address(context, builder, signature.args, arguments, lanes)
            new = _convert(context, builder, arguments[2], value, lanes)
            fits = builder.icmp_signed(">=", left, left.type(lanes.count))
            with builder.if_else(fits, likely=True) as (whole, ragged):
                with whole:
                    write_at(builder, pointer, new)
                with ragged, cgutils.for_range(builder, left) as loop:
                    first = builder.bitcast(pointer, new.type.element.as_pointer())
                    entry = builder.gep(first, [loop.index])
                    write_at(builder, entry, builder.extract_element(new, loop.index))
            return context.get_dummy_value()

        return types.none(array, index, value), generate

    return intrinsic(write)


# Both take (array, index, lanes), and stop at the end of the array's last axis.
store, add_to = _writer(adds=False), _writer(adds=True)


@intrinsic
def reflect(_: Any, array: Any, index: Any) -> Any:
    """Copy the square of side `SQUARE` at array[i, j], transposed, to array[j, i]."""
    lanes = Lanes(array.dtype, SQUARE)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def row(first: Any, k: int, column: Any) -> Any:
            at = context.make_tuple(builder, index, [builder.add(first, first.type(k)), column])
            return _address(context, builder, signature.args, (arguments[0], at), lanes)[0]

        i, j = cgutils.unpack_tuple(builder, arguments[1])
        rows, order = [builder.load(row(i, k, j), align=1) for k in range(SQUARE)], range(SQUARE)
        for bit in (4, 2, 1):  # swap this bit between an entry's row and its column
            rows = [
                shuffled(
                    builder,
                    rows[k & ~bit],
                    rows[k | bit],
                    ((n & ~bit | k & bit) + SQUARE * bool(n & bit) for n in order),
                )
                for k in order
            ]
        for k in order:
            builder.store(rows[k], row(j, k, i), align=1)
        return context.get_dummy_value()

    return types.none(array, index), generate


@intrinsic
def zeros(_: Any, array: Any) -> Any:
    """Lanes of the array's type."""
    lanes = Lanes(array.dtype)
    return lanes(array), lambda context, *_: context.get_value_type(lanes)(None)


@intrinsic
def fills_one_register(_: Any) -> Any:
    """Whether a `Lanes` value does. Twice as many sums must then be under way to hide latency."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        features = context.codegen().magic_tuple()[-1].split(",")
        return cgutils.true_bit if "+avx512f" in features else cgutils.false_bit

    return types.boolean(), generate


@intrinsic
def barrier(_: Any) -> Any:
    """No instruction at all, but LLVM moves no load across it, and unrolls no loop around it."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        return context.get_dummy_value()

    return types.none(), generate


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = arguments[0].type.element(-0.0)
        return _call(builder, "llvm.vector.reduce.fadd.{}", lanes, zero.type, zero, arguments[0])

    return lanes.dtype(lanes), generate


@intrinsic
def capped(_: Any, lanes: Any) -> Any:
    """The lanes, with NaN too, lowered to where 2⁻ᵗ is negligible but clear of slow subnormals."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        t, cap = arguments[0], arguments[0].type(60.0 if lanes.dtype.bitwidth == 32 else 500.0)
        return builder.select(builder.fcmp_ordered("<", t, cap), t, cap)

    return lanes(lanes), generate


@intrinsic
def half_power(_: Any, lanes: Any) -> Any:
    """2⁻ᵗ for a `capped` t ≥ 0, by a polynomial that is accurate to the last few bits."""
    bits = lanes.dtype.bitwidth
    degree, mantissa = (6, 23) if bits == 32 else (10, 52)
    fitted = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=(-0.5, 0.5))
    series = [1.0, *fitted.convert(kind=np.polynomial.Polynomial).coef[1:].tolist()]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        t = arguments[0]
        real, whole = t.type, ir.VectorType(ir.IntType(bits), lanes.count)
        # Adding this rounds to a whole number, and leaves that number in the low bits.
        rounder = real(1.5 * 2.0**mantissa)
        rounded = _add(builder, t, rounder)
        nearest = _subtract(builder, rounded, rounder)
        fraction, value = _subtract(builder, nearest, t), real(series[-1])
        for coefficient in series[-2::-1]:
            value = _add(builder, _multiply(builder, value, fraction), real(coefficient))
        exponent = builder.shl(builder.bitcast(rounded, whole), whole(mantissa))
        return builder.bitcast(builder.sub(builder.bitcast(value, whole), exponent), real)

    return lanes(lanes), generate
