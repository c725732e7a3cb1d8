"""How every hot loop is compiled, and the two operations that numba cannot vectorise unaided."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, overload

# Sums may be reordered, which vectorises them, but NaN and infinity keep their meaning.
_FLAGS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def _cached(function: Callable[..., Any], nogil: bool) -> Any:
    try:
        return numba.njit(function, cache=True, nogil=nogil, **_FLAGS)
    except RuntimeError:  # neither the package's folder nor a home is writable
        return numba.njit(function, nogil=nogil, **_FLAGS)


def compiled(function: Callable[..., Any]) -> Any:
    """A long loop: cached on disk, and run without the GIL."""
    return _cached(function, nogil=True)


def brief(function: Callable[..., Any]) -> Any:
    """A pass or two over a vector, after which winning the GIL back would cost the most."""
    return _cached(function, nogil=False)


def part(function: Callable[..., Any]) -> Any:
    """What only compiled code may call."""
    flags: dict[str, Any] = _FLAGS | {"no_cpython_wrapper": True}
    return numba.njit(function, **flags)


_SAME_SIZE = {types.float32: types.int32, types.int32: types.float32, types.int64: types.float64}


def _reinterpret(_: Any, value: Any) -> Any:
    """The same bits as another type: a float32 as an int32, or an integer as a float."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return _SAME_SIZE[value](value), generate


reinterpret: Any = intrinsic(_reinterpret)


def half_power(t: Any) -> Any:
    """2⁻ᵗ for t ≥ 0. Compiled, it is a polynomial accurate to the last few bits."""
    return 2.0**-t


@overload(half_power, jit_options={"fastmath": {"contract"}})
def _half_power(t: Any) -> Any:
    # The cap on t keeps later products clear of subnormal numbers, which are slow.
    single = t == types.float32
    real: Any = np.float32 if single else np.float64
    whole: Any = np.int32 if single else np.int64
    degree, shift, cap = (6, 23, 60) if single else (10, 52, 500)
    fitted = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=(-0.5, 0.5))
    series = [1.0, *fitted.convert(kind=np.polynomial.Polynomial).coef[1:]]
    even, odd = (tuple(real(c) for c in series[first::2][::-1]) for first in (0, 1))
    one = (2 ** (7 if single else 10) - 1) << shift

    def polynomial(t: Any) -> Any:
        t = t if t < real(cap) else real(cap)
        nearest = np.int32(t + real(0.5))
        fraction = real(nearest) - t
        # Two short chains of multiplications overlap in the processor; one long one cannot.
        square, evens, odds = fraction * fraction, even[0], real(0)
        for k in range(degree // 2):
            evens = evens * square + even[k + 1]
            odds = odds * square + odd[k] if k else odd[0]
        return (evens + fraction * odds) * reinterpret(whole(one - (nearest << shift)))

    return polynomial
