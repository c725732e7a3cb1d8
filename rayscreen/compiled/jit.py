"""How every hot loop is compiled."""

import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite.binding import ffi
from numba import types
from numba.core import caching, compiler, lowering, serialize, typed_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import register_pass
from numba.extending import intrinsic

from rayscreen.compiled.calls import link_by_address


class _Lower(lowering.Lower):
    def extract_function_arguments(self) -> list[Any]:
        """The caller keeps its arrays alive, so only a loop that may return one must count it.

        No loop may keep an argument in any other way, such as in a list.
        """
        given = super().extract_function_arguments()
        if not self.context.data_model_manager[self.fndesc.restype].contains_nrt_meminfo():
            self.fnargs = list(map(self._borrowed, self.fndesc.argtypes, given))
        return self.fnargs

    def _borrowed(self, kind: Any, value: Any) -> Any:
        """Without an owner, neither it nor its views cost an atomic count of references."""
        if isinstance(kind, types.Array):
            owner = self.context.data_model_manager[kind].get_field_position("meminfo")
            return self.builder.insert_value(value, value.type.elements[owner](None), owner)
        members: Any = kind if isinstance(kind, types.BaseTuple) else ()
        for index, member in enumerate(members):
            inner = self._borrowed(member, self.builder.extract_value(value, index))
            value = self.builder.insert_value(value, inner, index)
        return value

    def pre_lower(self) -> None:
        super().pre_lower()
        # On Intel's AVX-512, LLVM vectorises at half width unless a function asks, to spare the
        # clock rate. Code in lanes pays that price anyway. llvmlite's `add` knows no such name.
        set.add(self.function.attributes, '"prefer-vector-width"="512"')


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "rayscreen_lowering"
    lowering_class = _Lower


class _Compiler(compiler.CompilerBase):
    """numba's own passes, but for `_Lower`. The rest of the process is not affected."""

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, description)
            for step, description in manager.passes
        ]
        manager.finalize()
        return [manager]


# Sums may be reordered, which vectorises them, but NaN and infinity keep their meaning.
_FLAGS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "pipeline_class": _Compiler,
}


_IMPORT = re.compile(r"from (rayscreen[\w.]*) import (\([^)]*\)|.*)")


def sources_digest(package: Path) -> bytes:
    """Of the modules that import this one, and of all they import in turn. Empty without sources.

    A compiled loop has its callees and their constants built in, whichever file they come from.
    """
    texts, imports = {}, {}
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        name = name.removesuffix(".__init__")
        with suppress(OSError):  # an editor's lock file is a broken link
            texts[name] = path.read_text("utf-8", "replace")
            imports[name] = {
                imported
                for module, names in _IMPORT.findall(texts[name])
                for imported in (
                    module,
                    *(f"{module}.{each}" for each in re.findall(r"\w+", names)),
                )
            }
    used = [name for name in texts if __name__ in imports[name]]
    for name in used:
        used.extend(imports[name].intersection(texts).difference(used))
    content = "".join(name + texts[name] for name in sorted(used))
    return hashlib.sha256(content.encode()).digest() if used else b""


_SOURCES = sources_digest(Path(__file__).parents[__name__.count(".") - 1])


class _CacheFiles:
    """A file for each signature and processor, led by a checksum of its code and of the sources.

    numba's own index notices a change only in the function's file, and after a failed write it
    points to whatever code was there before.
    """

    def __init__(self, stem: Path) -> None:
        self._stem = stem

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            checksum, _, code = self._path(key).read_bytes().partition(b"\n")
            if checksum == self._checksum(key, code):
                return pickle.loads(code)
        return None

    def save(self, key: Any, data: Any) -> None:
        code = serialize.dumps(data)
        self._path(key).write_bytes(self._checksum(key, code) + b"\n" + code)

    def _path(self, key: Any) -> Path:
        variant = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return Path(f"{self._stem}.{sys.implementation.cache_tag}.{variant}.jit")

    def _checksum(self, key: Any, code: bytes) -> bytes:
        origin = repr((_SOURCES, numba.__version__, self._path(key).name)).encode()
        return hashlib.sha256(origin + code).hexdigest().encode()


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        if _SOURCES:  # else numba goes by the frozen program or the archive as a whole
            self._cache_file: Any = _CacheFiles(Path(self.cache_path, name))

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk costs the next process time, and nothing else
            super().save_overload(sig, data)


def _cached(function: Callable[..., Any], **flags: Any) -> Any:
    # Unless it is said, a loop that a `leaf` calls could not allocate either.
    flags["_nrt"] = True
    dispatcher: Any = numba.njit(function, **flags, **_FLAGS)
    link_by_address(dispatcher)
    with suppress(RuntimeError):  # neither the package's folder nor a home is writable
        dispatcher._cache = _Cache(function)
    return dispatcher


def _hold_compiler() -> None:
    global_compiler_lock.acquire()
    ffi.lib._lock.__enter__()


def _release_compiler() -> None:
    ffi.lib._lock.__exit__(None, None, None)
    global_compiler_lock.release()


# A fork waits while another thread compiles or loads a loop, or the child could never do either.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_compiler, after_in_parent=_release_compiler, after_in_child=_release_compiler
    )


def compiled(function: Callable[..., Any]) -> Any:
    """A long loop: cached on disk, and run without the GIL."""
    return _cached(function, nogil=True)


def brief(function: Callable[..., Any]) -> Any:
    """A pass or two over a vector, after which winning the GIL back would cost the most."""
    return _cached(function, nogil=False)


def part(function: Callable[..., Any]) -> Any:
    """A loop that only compiled code may call."""
    return _cached(function, no_cpython_wrapper=True)


def leaf(function: Callable[..., Any]) -> Any:
    """What is built into its compiled callers. It allocates nothing, so counts no references."""
    flags: dict[str, Any] = {"no_cpython_wrapper": True, "forceinline": True, "_nrt": False}
    return numba.njit(function, **flags, **_FLAGS)


_SAME_SIZE: dict[Any, Any] = {types.float32: types.int32, types.float64: types.int64}
_SAME_SIZE |= {whole: real for real, whole in _SAME_SIZE.items()}


def _reinterpret(_: Any, value: Any) -> Any:
    """The same bits as another type: a float as an integer of its size, or the reverse."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return _SAME_SIZE[value](value), generate


reinterpret: Any = intrinsic(_reinterpret)
