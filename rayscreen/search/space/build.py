"""Turn whatever the user gave as a space into a `Space`."""

import math
import os
import reprlib
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.search.space.dimensions import (
    Choices,
    Dimension,
    Distribution,
    Draws,
    Range,
    is_plain,
    tidy,
)
from rayscreen.search.space.reader import read_branches, unknown
from rayscreen.search.space.space import Branch, Space

MAX_VALUES = 1_000_000
# An object that can only draw (`rvs`) is represented by this many of its draws.
DRAWS = 1000


def packaged_spaces() -> dict[str, Path]:
    """The spaces that come with rayscreen, by name."""
    package = Path(__file__).resolve().parents[2]
    # The wheel carries the folder inside the package; a checkout has it beside it.
    folder = package / "search_spaces"
    if not folder.is_dir():
        folder = package.parent / "search_spaces"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def make_space(spec: Any, *, n_features: int, models: Sequence[str] | None = None) -> Space:
    """Build and check a space.

    `spec` is a `param_grid`, `param_distributions`, a list of them, a YAML file, a packaged
    name, or None for the default space of each of `models`. The other two arguments apply to
    YAML only: its gamma is divided by `n_features`, and its branches are cut down to `models`.
    """
    if isinstance(spec, Space):
        return spec
    if spec is None or isinstance(spec, str | os.PathLike):
        return _yaml_space(spec, list(dict.fromkeys(models or ())), max(n_features, 1))
    return _python_space(spec)


def _yaml_space(spec: str | os.PathLike[str] | None, models: list[str], n_features: int) -> Space:
    # Imported here so that naming the spaces, as `--help` does, does not load the solver.
    from rayscreen.search.space import families

    families.check_models(models)
    if families.mixes_tasks(models):
        raise RayscreenError(
            f"{', '.join(models)}: one search cannot rank regressors and classifiers together"
        )
    if spec is None:
        paths = [packaged_spaces()[model] for model in models or [families.DEFAULT_MODEL]]
    else:
        paths = [_find(spec)]
    try:
        written = [entries for path in paths for entries in read_branches(path)]
        return families.named_space(written, models, n_features)
    except RayscreenError as error:
        raise RayscreenError(f"search space {spec or 'default'}: {error}") from None
    except OSError as error:
        raise RayscreenError(f"cannot read the search space {spec}: {error.strerror}") from None


def _find(spec: str | os.PathLike[str]) -> Path:
    packaged = packaged_spaces()
    path = Path(os.path.expanduser(spec))  # noqa: PTH111 (Path.expanduser raises on "~typo")
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        return path
    if (name := os.fspath(spec).lower()) in packaged:
        return packaged[name]
    raise RayscreenError(
        f"there is no file {os.fspath(spec)!r}; {unknown('space', name, packaged)}"
    )


def _python_space(spec: Any) -> Space:
    """From scikit-learn's `param_grid` or `param_distributions`."""
    grids = [spec] if isinstance(spec, Mapping) else spec
    if not isinstance(grids, Sequence) or not all(isinstance(grid, Mapping) for grid in grids):
        raise RayscreenError(
            "a space is a dict of parameters, a list of such dicts, a YAML file or the name of "
            f"a packaged space, not {reprlib.repr(spec)}"
        )
    if not grids:
        raise RayscreenError("the space is an empty list; give at least one dict of parameters")
    return Space(tuple(map(_branch, grids)))


def _branch(grid: Mapping[Any, Any]) -> Branch:
    dimensions, for_tune = {}, any(map(_is_tunes, grid.values()))
    for name, values in grid.items():
        if not isinstance(name, str):
            raise RayscreenError(f"a parameter's name must be text, not {name!r}")
        try:
            # In a space for Tune, a constant stands without a list around it.
            dimensions[name] = _dimension([values] if for_tune and is_plain(values) else values)
        except RayscreenError as error:
            raise RayscreenError(f"parameter {name!r}: {error}") from None
    return Branch(dimensions)


def _dimension(values: Any) -> Dimension:
    if isinstance(values, Range):
        return values
    if _is_tunes(values):
        return _from_tune(values)
    if hasattr(values, "ppf"):
        return _from_scipy(values)
    if hasattr(values, "rvs"):
        random_state = np.random.RandomState(0)
        return Draws([values.rvs(random_state=random_state) for _ in range(DRAWS)])
    if type(values).__module__.startswith("optuna."):
        return _from_optuna(values)
    is_list = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not is_list and not (isinstance(values, np.ndarray) and values.ndim == 1):
        raise RayscreenError(
            f"give a list of values or a distribution, not {reprlib.repr(values)}; "
            "wrap a single value in a list"
        )
    _check_count(values)
    return Choices(list(values))


def _check_count(values: Sized) -> None:
    if not 0 < len(values) <= MAX_VALUES:
        raise RayscreenError(f"give 1 to {MAX_VALUES:,} values, not {len(values):,}")


def _from_scipy(frozen: Any) -> Dimension:
    """The three usual distributions are ranges, which are faster and have edges to report."""
    try:
        median = float(frozen.ppf(0.5))
    except TypeError as error:
        raise RayscreenError(f"the distribution is incomplete: {error}") from None
    if not math.isfinite(median):
        raise RayscreenError("the distribution's arguments are invalid; is low below high?")
    family = getattr(getattr(frozen, "dist", None), "name", None)
    if family not in ("uniform", "randint", "loguniform", "reciprocal"):
        return Distribution(frozen)
    low, high = (end.item() for end in np.array(frozen.support()))
    if low == high:
        return Choices([low])
    if family in ("uniform", "randint"):
        return Range(low, high, integer=family == "randint")
    shifted = low <= 0 or not math.isclose(median, math.sqrt(low) * math.sqrt(high))
    return Distribution(frozen) if shifted else Range(low, high, log=True)


def _is_tunes(values: Any) -> bool:
    """Told by its looks, as importing Ray takes a second."""
    is_grid = isinstance(values, Mapping) and values.keys() == {"grid_search"}
    return is_grid or type(values).__module__.startswith("ray.tune.")


def _from_tune(domain: Any) -> Dimension:
    if isinstance(domain, Mapping) or hasattr(domain, "categories"):
        values = list(domain["grid_search"] if isinstance(domain, Mapping) else domain.categories)
        if any(map(_is_tunes, values)):
            raise RayscreenError("Tune's distributions cannot be nested; give a list of dicts")
        return _dimension(values)
    if not hasattr(domain, "lower"):
        raise RayscreenError("tune.sample_from has no range to search; give a list of dicts")
    law, integer = domain.get_sampler(), type(domain).__name__ == "Integer"
    step = getattr(law, "q", None)
    law = law if step is None else law.sampler
    step = None if integer and step == 1 else step
    if str(law) == "Normal" and step is None:
        from scipy.stats import norm

        return Distribution(norm(law.mean, law.sd))
    # Tune leaves out an integer range's upper end, unless the range has a step.
    low, high = domain.lower, domain.upper - (integer and step is None)
    if low == high:
        return Choices([low])
    whole = Range(low, high, str(law) == "LogUniform", integer)
    if step is None:
        return whole
    if whole.log:
        raise RayscreenError("a log range cannot have a step; use tune.loguniform")
    multiples = range(math.ceil(tidy(low / step)), math.floor(tidy(high / step)) + 1)
    _check_count(multiples)
    return Choices([int(each * step) if integer else tidy(each * step) for each in multiples])


def _from_optuna(distribution: Any) -> Dimension:
    if hasattr(distribution, "choices"):
        return Choices(distribution.choices)
    low, high, step = distribution.low, distribution.high, distribution.step
    if low == high:
        return Choices([low])
    integer = isinstance(low, int)
    whole = Range(low, high, distribution.log, integer)
    if step is None or (integer and step == 1):
        return whole
    points = round((high - low) / step) + 1
    if points > MAX_VALUES:
        raise RayscreenError(f"the step gives more than {MAX_VALUES:,} values; leave it out")
    return Choices(whole.levels(points))
