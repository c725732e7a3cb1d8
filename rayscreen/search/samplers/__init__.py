"""Samplers choose the candidates of a search. A new one is a file and a line in `SAMPLERS`."""

from numbers import Integral
from typing import Any

from rayscreen.errors import RayscreenError
from rayscreen.search.samplers.ga import GeneticSampler
from rayscreen.search.samplers.grid import GridSampler
from rayscreen.search.samplers.optuna import OptunaSampler
from rayscreen.search.samplers.portfolio import Portfolio
from rayscreen.search.samplers.pso import SwarmSampler
from rayscreen.search.samplers.random import RandomSampler
from rayscreen.search.samplers.sampler import DEFAULT_TRIALS, Sampler
from rayscreen.search.space import Space
from rayscreen.search.space.reader import unknown

__all__ = ["DEFAULT_TRIALS", "SAMPLERS", "Sampler", "make_sampler"]

SAMPLERS: dict[str, type[Sampler]] = {
    "grid": GridSampler,
    "random": RandomSampler,
    "pso": SwarmSampler,
    "ga": GeneticSampler,
    "optuna": OptunaSampler,
}


def make_sampler(
    sampler: Any, space: Space, *, n_trials: int | None = None, seed: int | None = None
) -> Sampler:
    """`sampler` is a name in `SAMPLERS`, "auto", or an instance of an Optuna sampler."""
    if n_trials is not None:
        if not isinstance(n_trials, Integral) or isinstance(n_trials, bool) or n_trials < 1:
            raise RayscreenError(f"the number of trials must be 1 or more, not {n_trials!r}")
        n_trials = int(n_trials)
    seed = None if seed is None else int(seed)
    if hasattr(sampler, "sample_independent") and not isinstance(sampler, type):
        return OptunaSampler(space, n_trials, seed, sampler)
    if sampler == "auto":
        sampler = "grid" if space.is_grid else "optuna"
    if not isinstance(sampler, str) or sampler not in SAMPLERS:
        choices = unknown("sampler", sampler, ["auto", *SAMPLERS])
        raise RayscreenError(f"{choices}, or pass an instance of an Optuna sampler")
    if Portfolio.suits(space, SAMPLERS[sampler]):
        return Portfolio(space, n_trials, seed, SAMPLERS[sampler])
    return SAMPLERS[sampler](space, n_trials, seed)
