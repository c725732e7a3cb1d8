"""The place of a row's largest score, found a `Lanes` at a time.

An argmax does not vectorise, but a maximum does. So the place rides in each score's lowest 16 bits,
which only blurs the choice between scores within 1% of each other. NaN and −∞ never win.
"""

from typing import Any

from llvmlite import ir
from numba import types

from rayscreen.compiled.lanes import Lanes, intrinsic, shuffled, spread

_WORD = ir.IntType(16)


def _larger(builder: Any, first: Any, second: Any) -> Any:
    """The second if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _as_integers(builder: Any, value: Any, lanes: Lanes) -> Any:
    return builder.bitcast(value, ir.VectorType(ir.IntType(lanes.dtype.bitwidth), lanes.count))


@intrinsic
def no_best(_: Any, array: Any) -> Any:
    """What `keep_best` starts from, for scores of the array's type. Its place is 0."""
    lanes = Lanes(array.dtype)
    return lanes(array), lambda context, *_: context.get_value_type(lanes)(-(2.0**127))


@intrinsic
def keep_best(_: Any, best: Any, scores: Any, first: Any) -> Any:
    """Lane by lane, the better. `first` is the place of the first score: whole lanes, below 2¹⁶."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = best.dtype.bitwidth // _WORD.width
        count = best.count * words
        given = builder.bitcast(arguments[1], ir.VectorType(_WORD, count))
        places = spread(builder, builder.trunc(arguments[2], _WORD), count)
        mixed = shuffled(
            builder, given, places, [k + count * (k % words == 0) for k in range(count)]
        )
        return _larger(builder, builder.bitcast(mixed, arguments[0].type), arguments[0])

    return best(best, scores, first), generate


@intrinsic
def best_place(_: Any, best: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits, count = _as_integers(builder, arguments[0], best), best.count
        left = builder.bitcast(builder.or_(bits, bits.type([*range(count)])), arguments[0].type)
        while count := count // 2:
            halves = (shuffled(builder, left, left, range(k, k + count)) for k in (0, count))
            left = _larger(builder, *halves)
        place = builder.trunc(builder.bitcast(left, bits.type.element), _WORD)
        return builder.zext(place, ir.IntType(64))

    return types.uint64(best), generate


@intrinsic
def over_root(_: Any, x: Any, y: Any) -> Any:
    """A score that ranks as x/√y does, to within 10%, for a fraction of a division's cost.

    A float's bits are nearly its logarithm. It is meaningless unless y > 0 and |x| is far above
    the smallest floats.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        top, bottom = (_as_integers(builder, each, x) for each in arguments)
        bits = builder.sub(top, builder.lshr(bottom, bottom.type(1)))
        return builder.bitcast(bits, arguments[0].type)

    return x(x, y), generate
