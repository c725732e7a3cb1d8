"""Calls out of a compiled loop: to another one by its address, to Python, and to the clock."""

import hashlib
from collections.abc import Callable, Generator
from functools import partial
from importlib import import_module
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # its own annotations do not fit how intrinsics are called


def link_by_address(dispatcher: Any) -> None:
    """Make compiled callers jump to this loop. numba would compile a copy into each of them."""
    add_overload = dispatcher.add_overload

    def add(result: Any) -> None:
        add_overload(result)
        kinds = result.signature.args
        generate = partial(_call, (dispatcher.__module__, dispatcher.__name__, kinds))
        dispatcher.targetctx.remove_user_function(result.entry_point)
        dispatcher.targetctx.insert_func_defn([(generate, result.entry_point, kinds)])

    dispatcher.add_overload = add


def _call(loop: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    # numba runs these before it loads the caller from its cache.
    context.active_code_library._reload_init.add(partial(_publish, *loop))
    convention, result, kinds = context.call_conv, signature.return_type, signature.args
    callee = cgutils.get_or_insert_function(
        builder.module, convention.get_function_type(result, kinds), _publish(*loop)
    )
    status, value = convention.call_function(builder, callee, result, kinds, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return value


def _publish(module: str, name: str, kinds: tuple[Any, ...]) -> str:
    """Load a loop, and name its address. numba's own names differ between processes."""
    dispatcher = getattr(import_module(module), name)
    dispatcher.compile(kinds)
    result = dispatcher.overloads[kinds]
    symbol = f"{module}.{name}.{hashlib.sha256(repr(kinds).encode()).hexdigest()[:16]}"
    binding.add_symbol(symbol, result.library.get_pointer_to_function(result.fndesc.mangled_name))
    return symbol


def hosted(loop: Callable[..., Any], serve: Callable[[int], bool], *arguments: Any) -> Any:
    """`loop(host, *arguments)`, within which `ask(host, task)` is `serve(task)`.

    Once `serve` has raised, every answer is False, and the error is raised when the loop returns.
    """
    errors: list[BaseException] = []
    send = _serving(serve, errors).send
    send(None)
    result = loop(id(send), *arguments)
    if errors:
        raise errors.pop()
    return result


def _serving(serve: Any, errors: list[BaseException]) -> Generator[bool, Any, None]:
    """A pending Ctrl-C strikes as Python resumes. A function would not yet be inside its `try`."""
    answer = True
    try:
        while True:
            answer = serve((yield answer))
    except GeneratorExit:
        raise
    except BaseException as error:
        errors.append(error)


@intrinsic
def ask(_: Any, host: Any, task: Any) -> Any:
    """See `hosted`. It takes the GIL, so Python's signal handlers run too."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python = context.get_python_api(builder)
        lock = python.gil_ensure()
        number = python.long_from_longlong(arguments[1])
        send = builder.inttoptr(arguments[0], python.pyobj)
        answer = python.call_function_objargs(send, [number])
        with builder.if_then(cgutils.is_null(builder, answer)):
            python.err_clear()
        is_true = builder.icmp_unsigned("==", answer, python.get_c_object("_Py_TrueStruct"))
        python.decref(answer)
        python.decref(number)
        python.gil_release(lock)
        return is_true

    return types.boolean(types.int64, types.int64), generate


@intrinsic
def ticks(_: Any) -> Any:
    """The processor's own clock, in unknown units. It needs no GIL, and is 0 if there is none."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        kind, name = ir.FunctionType(ir.IntType(64), []), "llvm.readcyclecounter"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return types.int64(), generate
