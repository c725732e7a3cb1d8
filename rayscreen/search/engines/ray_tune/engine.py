"""The Ray engine: each batch of candidates is a Ray Tune trial, on actors that are reused."""

from collections.abc import Callable

from rayscreen.search.coordinator import Coordinator
from rayscreen.search.engines.ray_tune.session import ray_session
from rayscreen.search.objective import Objective
from rayscreen.search.records import SearchSettings


def run(
    coordinator: Coordinator,
    objective: Objective,
    settings: SearchSettings,
    announce: Callable[[str], None],
) -> None:
    with ray_session(settings.address, settings.workers, announce):
        # The session imports Ray first, under its own settings and while the head starts.
        from rayscreen.search.engines.ray_tune.experiments import run_on_cluster

        run_on_cluster(coordinator, objective, settings.workers, announce)
