"""A search's progress as Ray metrics, which Prometheus reads as ray_rayscreen_<name>."""

from ray.util.metrics import Gauge

from rayscreen.search.objective import Objective
from rayscreen.search.records import Progress

_DESCRIPTIONS = {
    "trials_done": "Trials finished, in any way",
    "trials_total": "Trials planned",
    "best_score": "The best cross-validated score, with the metric's usual sign",
    "screened_proved": "Mean share of samples proved fixed",
    "screened_set_aside": "Mean share of samples set aside",
    "store_bytes": "Size of the stored solutions",
    "store_hit_rate": "Share of trials that started from another's solution",
}


class Metrics:
    """A listener for the coordinator."""

    def __init__(self, search: str, objective: Objective) -> None:
        self._tags = {"search": search}
        self._objective = objective
        self._gauges = {
            name: Gauge(f"rayscreen_{name}", description, ("search",))
            for name, description in _DESCRIPTIONS.items()
        }
        self._scored = 0
        self._proved = 0.0
        self._set_aside = 0.0

    def __call__(self, progress: Progress) -> None:
        scored = [result for result in progress.latest if result.status == "ok"]
        self._scored += len(scored)
        self._proved += sum(result.screened_proved for result in scored)
        self._set_aside += sum(result.screened_set_aside for result in scored)
        values = {
            "trials_done": progress.done,
            "trials_total": progress.total,
            "screened_proved": self._proved / max(self._scored, 1),
            "screened_set_aside": self._set_aside / max(self._scored, 1),
            "store_bytes": progress.store_bytes,
            "store_hit_rate": progress.store_hit_rate,
        }
        if progress.leaders:
            values["best_score"] = self._objective.shown(progress.leaders[0].score)
        for name, value in values.items():
            self._gauges[name].set(value, self._tags)
