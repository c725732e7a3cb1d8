"""Turn whatever the user gave as a space into a `Space`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rayscreen.errors import RayscreenError
from rayscreen.search.space.python import python_space
from rayscreen.search.space.reader import read_branches, unknown
from rayscreen.search.space.space import Space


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
    return python_space(spec)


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
