"""How every hot loop is compiled."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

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


def leaf(function: Callable[..., Any]) -> Any:
    """A `part` that allocates nothing, and so is spared the slow counting of references."""
    flags: dict[str, Any] = _FLAGS | {"no_cpython_wrapper": True, "_nrt": False}
    return numba.njit(function, **flags)


_SAME_SIZE = {types.float32: types.int32, types.int32: types.float32}


def _reinterpret(_: Any, value: Any) -> Any:
    """The same bits as another type: a float32 as an int32, or the reverse."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return _SAME_SIZE[value](value), generate


reinterpret: Any = intrinsic(_reinterpret)
