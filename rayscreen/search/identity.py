"""What a search was run on, as digests, so that a resume on anything else can be refused.

Run folders hold these digests, so a change to how one is made stops them from resuming.

The user's own code counts too. A walk starts at the scorers, the estimator and the space, and
follows what their functions use. It reads bytecode, since a source file may be missing or newer
than the code that runs. An installed library's code is known by its name alone, so that an upgrade
does not prevent a resume.
"""

import dis
import functools
import hashlib
import importlib
import importlib.util
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.metadata_routing import get_routing_for_object

from rayscreen.search.objective import Objective
from rayscreen.search.space import Space
from rayscreen.search.space.dimensions import describe_value, is_plain


def identify(objective: Objective, space: Space, race: bool) -> dict[str, str]:
    """A digest of each part, under the name by which a message refers to it."""
    scorers = {name: describe_value(call) for name, call in objective.scoring.scorers.items()}
    scoring = [
        scorers,
        objective.scoring.primary(scorers),
        objective.pooled,
        objective.train_scores,
    ]
    data = objective.data
    parts = {
        "the data's features": data.X,
        "the data's target": data.y if data.vector is None else data.vector,
        "the weights or other fit parameters": [data.fit_params, data.score_params],
        "the folds": data.folds,
        "the search space": json.dumps(space.describe(), sort_keys=True),
        "the estimator": describe_value(objective.estimator),
        "the scoring": scoring,
        "whether to race": race,
    }
    return {name: digest_of(part) for name, part in parts.items()}


def digest_of(value: Any) -> str:
    """A hash of the values alone, the same under every release of the libraries."""
    digest = hashlib.sha256()
    for chunk in _chunks(value):
        digest.update(chunk)
        digest.update(b"\0")
    return digest.hexdigest()


def _chunks(value: Any) -> Iterator[Any]:
    """Bytes that depend on the values, but not on how they lie in memory."""
    if isinstance(value, dict):
        yield from _chunks(sorted(value.items()))
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}".encode()
        for item in value:
            yield from _chunks(item)
    elif hasattr(value, "columns") and hasattr(value, "items"):
        yield from _chunks(list(value.items()))
    elif issparse(value):
        matrix = value.tocsr().sorted_indices()
        yield from _chunks([matrix.shape, matrix.indptr, matrix.indices, matrix.data])
    elif getattr(value, "shape", ()) or hasattr(value, "to_pylist"):
        array = np.asarray(value)
        yield str(array.shape).encode()
        numeric = array.dtype.kind in "biuf"
        yield np.ascontiguousarray(array, float) if numeric else repr(array.tolist()).encode()
    else:
        yield repr(describe_value(value)).encode()


def function_digests(objective: Objective, space: Space) -> dict[str, str]:
    """A digest of each function and of each value that it uses, under a name for messages."""
    walk, scorers = _CodeWalk(), objective.scoring.scorers
    walk.describe([scorers, objective.estimator, space.objects])
    if objective.config["enable_metadata_routing"]:
        consumers = [objective.estimator, *scorers.values()]
        walk.note("the metadata routing", [str(get_routing_for_object(c)) for c in consumers])
    return walk.digests


class _CodeWalk:
    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._seen: dict[int, tuple[Any, str]] = {}  # holds each object, so its id stays its own

    def note(self, name: str, value: Any) -> None:
        description = self.describe(value)
        # Namesakes, such as two lambdas, share an entry.
        self.digests[name] = digest_of([self.digests.get(name), description])

    def describe(self, value: Any) -> str:
        """Text that is the same in every process. The user's code on the way is noted."""
        if is_plain(value) or isinstance(value, np.generic | bytes):
            return repr(value)
        if id(value) not in self._seen:
            # Its type stands for an object that holds itself, or that refuses to be read.
            self._seen[id(value)] = value, type(value).__qualname__
            with suppress(Exception):
                self._seen[id(value)] = value, digest_of(self._content(value))
        return self._seen[id(value)][1]

    def _content(self, value: Any) -> Any:
        # Containers are copied first, as a scorer on another thread may be adding to them.
        if isinstance(value, dict):
            return sorted(map(self.describe, value.copy().items()))
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value.copy()))
        if isinstance(value, list | tuple):
            return repr(list(map(self.describe, tuple(value))))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, CodeType):
            return [self.describe(step) for step in _steps(value)]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, property | functools.cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, staticmethod | classmethod):
            return self.describe(value.__func__)
        return self._instance(value)

    def _function(self, function: FunctionType) -> str:
        code, scope, name = function.__code__, function.__globals__, function.__qualname__
        used = {}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                used[variable] = cell.cell_contents
        if not _is_users(scope.get("__name__"), scope.get("__file__")):
            # A library's decorator or factory may hold the user's functions and numbers.
            held = [each for each in used.values() if callable(each) or isinstance(each, float)]
            return name + self.describe(held)
        self.note(f"the function {name}", [code, function.__defaults__, function.__kwdefaults__])
        steps = list(_all_steps(code))
        for operation, argument in steps:
            if operation in ("LOAD_GLOBAL", "LOAD_NAME") and argument in scope:
                used[argument] = scope[argument]
            elif operation == "IMPORT_NAME" and (module := _users_module(argument)):
                used[argument] = module
        names = dict.fromkeys(argument for _, argument in steps if isinstance(argument, str))
        for variable, value in used.items():
            self._use(variable, value, name, names)
        return name

    def _use(self, variable: str, value: Any, user: str, names: Mapping[str, None]) -> None:
        """Of a module of the user's, only what the function names can matter."""
        self.note(f"{variable} in {user}", value)
        if isinstance(value, ModuleType) and _is_users_module(value.__name__):
            for name in (name for name in names if name in vars(value)):
                others = {other: None for other in names if other != name}
                self._use(f"{variable}.{name}", vars(value)[name], user, others)

    def _class(self, kind: type) -> str:
        for base in kind.__mro__:
            for name, member in (
                list(vars(base).items()) if _is_users_module(base.__module__) else ()
            ):
                if not name.startswith(("__", "_abc_")) or isinstance(member, FunctionType):
                    self.note(f"{base.__qualname__}.{name}", member)
        return repr([base.__qualname__ for base in (kind, *kind.__bases__)])

    def _instance(self, value: Any) -> Any:
        kind, attributes = type(value), dict(getattr(value, "__dict__", {}))
        if _is_users_module(kind.__module__):
            slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
            attributes |= {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
            for name, attribute in attributes.items():
                self.note(f"the attribute {name} of {kind.__qualname__}", attribute)
            return self.describe(kind)
        if "__wrapped__" in attributes:  # cached, vectorised or compiled
            return self.describe(attributes["__wrapped__"])
        if hasattr(value, "get_params"):
            self.describe(value.get_params(deep=False))
            fitted = {n: each for n, each in attributes.items() if n[-1] == "_" and n[0] != "_"}
            return [describe_value(value), self.describe(fitted)]
        if getattr(value, "shape", ()):
            return value
        if callable(value):  # such as a scorer of scikit-learn's, around a metric
            return [getattr(value, "__name__", kind.__name__), self.describe(attributes)]
        return describe_value(value)


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Operations and their arguments: no line numbers, comments or docstring."""
    for step in dis.get_instructions(code):
        is_constant = step.opcode in dis.hasconst
        yield step.opname, code.co_consts[step.arg or 0] if is_constant else step.argval


def _all_steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    """With those of the functions and comprehensions inside."""
    for operation, argument in _steps(code):
        yield from (
            _all_steps(argument) if isinstance(argument, CodeType) else [(operation, argument)]
        )


def _users_module(name: str) -> ModuleType | None:
    """For an import inside a function, which may not have run yet."""
    with suppress(Exception):
        package = importlib.util.find_spec(name.partition(".")[0])
        if package and _is_users(name, package.origin):
            return importlib.import_module(name)
    return None


def _is_users_module(name: str) -> bool:
    return _is_users(name, getattr(sys.modules.get(name), "__file__", None))


def _is_users(module: str | None, file: str | None) -> bool:
    package = (module or "").partition(".")[0]
    installed = {"site-packages", "dist-packages"} & {*Path(file or "").parts}
    return not (installed or package == "rayscreen" or package in sys.stdlib_module_names)
