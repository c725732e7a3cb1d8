"""The options of `rayscreen tune`, and those that a resumed run takes from its folder."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from rayscreen.errors import RayscreenError

LEAVE_ONE_OUT = "loo"
PLAIN_SPACE = "plain"  # each family's own space
DEFAULT_FOLDS = 5
DEFAULT_TEST_SIZE = 0.2
MAX_FOLDS = 1000

# These belong to one command and its machine. A resumed run does not inherit them.
_NOT_SAVED = ("out", "resume", "engine", "address", "workers", "time_budget")
# A resumed run inherits these but may change them: what matters is what they name or add.
_MAY_CHANGE = ("data", "space", "sampler", "trials", "trial_time_limit", "reading", "single")
# Columns are compared after their spellings are resolved.
_COLUMNS = ("target", "features", "drop", "group", "time", "weight")


@dataclass(frozen=True)
class TuneOptions:
    """Each field is the option of the same name; docs/command.md describes them."""

    data: str | None = None
    reading: dict[str, Any] = field(default_factory=dict)  # the fields of ReadOptions
    target: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    group: str | None = None
    time: str | None = None
    weight: str | None = None

    model: list[str] = field(default_factory=list)
    space: str | None = None
    sampler: str = "auto"
    trials: int | None = None
    seed: int = 0
    race: bool = False
    single: bool = False
    time_budget: float | None = None
    trial_time_limit: float | None = None

    metric: str | None = None
    cv: int | str | None = None
    repeats: int = 1
    test_size: float | None = None
    nested: int | None = None
    gap: int | None = None
    split_duplicates: bool = False

    engine: str = "ray"
    address: str | None = None
    workers: int | None = None
    out: str | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        for clashes, message in self._clashes():
            if clashes:
                raise RayscreenError(message)

    def _clashes(self) -> list[tuple[object, str]]:
        leaves_one_out = self.cv == LEAVE_ONE_OUT
        return [
            (self.address and self.engine != "ray", "--address needs --engine ray"),
            (self.gap is not None and not self.time, "--gap needs --time"),
            (self.time and leaves_one_out, "--cv loo would fit on the future: --time forbids it"),
            (self.time and self.repeats > 1, "--repeats cannot reshuffle the folds of --time"),
            (leaves_one_out and self.repeats > 1, "--repeats cannot reshuffle --cv loo"),
            (
                not leaves_one_out and self.folds * self.repeats > MAX_FOLDS,
                f"--cv times --repeats is over the limit of {MAX_FOLDS:,} folds",
            ),
            (self.nested and self.test_size, "--nested replaces --test-size: give one of them"),
        ]

    @property
    def folds(self) -> int:
        """Unless one row is left out at a time."""
        return int(self.cv or DEFAULT_FOLDS)

    @property
    def held_out_share(self) -> float:
        if self.nested:
            return 0.0
        return DEFAULT_TEST_SIZE if self.test_size is None else self.test_size

    def saved(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in _NOT_SAVED}

    def with_absolute_paths(self) -> Self:
        """So that a resume finds the files from any working directory."""
        data, space = (
            str(Path(name).absolute())
            if name and Path(name).exists() and not Path(name).is_dir()
            else name
            for name in (self.data, self.space)
        )
        return replace(self, data=data, space=space)


def resumed_options(saved: Mapping[str, Any], given: Mapping[str, Any]) -> TuneOptions:
    """The saved options, updated by those given again. Refuses a change that alters the scores."""
    for name, value in given.items():
        is_fixed = name not in (*_NOT_SAVED, *_MAY_CHANGE, *_COLUMNS)
        was = saved[name] or DEFAULT_FOLDS if name == "cv" else saved.get(name)
        if is_fixed and was not in (value, None, []):
            raise RayscreenError(
                f"cannot resume: --{name.replace('_', '-')} was {_typed(was)} "
                f"and is now {_typed(value)}"
            )
    reading = {**saved["reading"], **given.get("reading", {})}
    return TuneOptions(**{**saved, **given, "reading": reading})


def _typed(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return ",".join(value) if isinstance(value, list) else str(value)
