"""What runs next: the order of the candidates, and their folds.

Candidates form chains, along which each starts from a near one of smaller C. A leg takes a stretch
of one chain, or several short ones, through all folds or through one stage of a race.

A few legs are open at a time. Only the oldest can close, and only when nothing more can be planned.
Not until then do the sampler, the store and the race see its results. So the plan follows from the
seed and the number of workers, whatever finishes first.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator

from rayscreen.search.backlog import Leg, Trial
from rayscreen.search.candidate import Candidate
from rayscreen.search.evaluation import FoldResult
from rayscreen.search.objective import Objective, SplitData
from rayscreen.search.race import Race
from rayscreen.search.records import TrialResult
from rayscreen.search.samplers import Sampler
from rayscreen.search.store import STORE_BYTES, SolutionStore
from rayscreen.search.warm_starts import groups, plan_warm_starts

_DRAW_AHEAD = 10_000
_DRAW_AHEAD_ON_A_BUDGET = 36  # more, once sorted, would spend the budget on one corner of the space
_LONGEST_LEG = 128  # candidates
_LEG_SECONDS = 60.0  # at the usual cost; a kill can lose a whole leg if it is one path
_LEG_BYTES = STORE_BYTES // 8  # of solutions
_LONGEST_ADAPTIVE_LEG = 16
_ADAPTIVE_LEGS = 100  # for each worker, at least: a sampler that learns must see results often
# A race takes this many through a stage together: the more, the better its first leader, and the
# more a kill can lose.
_LARGEST_FIELD = 256
_FIELD_SECONDS = 30.0  # for each worker, on the first fold, at the usual cost
_SHORTEST_PATH = 3
_UNSOLVED = FoldResult()

Chain = deque[Candidate]


def usual_seconds(data: SplitData) -> float:
    """A rough cost of one candidate. A plan cannot go by measured ones, which differ each run."""
    return len(data.folds) * (2e-4 + 5e-9 * data.n_rows**2 * (1 + data.width / 200))


def default_time_limit(data: SplitData) -> float:
    """A thousand times the cost of a usual candidate: only a hopeless one reaches it."""
    return 30 + 1000 * usual_seconds(data)


class Schedule:
    """Draws from the sampler, ahead of time if it does not learn, and plans legs.

    `prune` must give each of the trials that it is passed a result.
    """

    def __init__(
        self,
        objective: Objective,
        sampler: Sampler,
        taken: set[int],
        budgeted: bool,
        race: Race | None,
        prune: Callable[[list[Trial]], None],
    ) -> None:
        self.store = SolutionStore()
        self._objective = objective
        self._sampler = sampler
        self._budgeted = budgeted
        self._race = race
        self._prune = prune
        self._n_folds = len(objective.data.folds)
        self._first_folds = race.stage(0) if race else range(self._n_folds)
        # Filling the gaps gives a resumed grid the numbers of an unbroken one.
        self._numbers: Iterator[int] = (n for n in itertools.count() if n not in taken)
        self._chains: list[Chain] = []
        self._left = self._at_first = sampler.total - len(taken)  # candidates in no leg yet
        self._exhausted = False
        self._workers = 1
        self._open: deque[Leg] = deque()
        self._due: deque[tuple[list[Trial], range]] = deque()  # legs that wait for room to open
        self._between: list[Trial] = []  # two stages of a race
        self._field = self._places = 0  # in the race's present field: all, and the free ones

    @property
    def finished(self) -> bool:
        return not (self._has_candidates or self._open or self._due or self._between)

    @property
    def _has_candidates(self) -> bool:
        return bool(self._chains) or (self._left > 0 and not self._exhausted)

    def repeat(self, result: TrialResult) -> None:
        """Run a trial of an earlier sitting again."""
        self._sampler.reserve(result.params)
        self._chains.append(deque([self._objective.resolver.resolve(result.params, result.number)]))
        self._left += 1

    def learn(self, results: list[TrialResult]) -> None:
        if self._race:
            self._race.update(results)
        for result in results:
            score = result.score if result.status == "ok" else None
            if self._race and self._sampler.adaptive and result.status == "pruned":
                score = self._race.estimate(result)  # it still shows how bad its region is
            self._sampler.tell(result.params, score)

    def plan(self, workers: int) -> Iterator[Leg]:
        """Every leg that can be opened now."""
        self._workers = workers
        # Enough to keep the workers busy behind a leg that takes several times as long.
        most = 3 + math.ceil(2 * (workers - 1) / len(self._first_folds)) if workers > 1 else 1
        while True:
            if len(self._open) < most and (self._due or self._refill()):
                self._open.append(self._make_leg(*self._due.popleft()))
                yield self._open[-1]
            elif self._open and not self._open[0].open_folds:
                self._close(self._open.popleft())
            else:
                return

    def _close(self, leg: Leg) -> None:
        good = (
            trial.candidate
            for trial in leg.trials
            if all(trial.folds[fold].status in ("ok", "unconverged") for fold in leg.folds)
        )
        places = {each.number: each.place.on(leg.folds) for each in good}
        self.store.add(leg.solutions, leg.nbytes, places)
        arrived = [trial for trial in leg.trials if trial.planned == leg.folds.stop]
        self._between += [trial for trial in arrived if trial.result is None]
        self.learn([trial.result for trial in arrived if trial.result is not None])

    def _refill(self) -> bool:
        """Find the next legs. False if an open one must close first, or if there are no more."""
        in_fields = self._race is not None and not self._sampler.adaptive
        while True:
            if self._between and not (in_fields and (self._open or self._may_enter)):
                self._go_on(in_fields)
            if in_fields and not (self._due or self._open or self._between):
                self._places = self._field = min(self._field_size(), self._left)
            if not self._due and (self._may_enter if in_fields else self._has_candidates):
                self._enter(in_fields)
            if self._due or self._open or not self._between:
                return bool(self._due)

    @property
    def _may_enter(self) -> bool:
        return self._places > 0 and self._has_candidates

    def _field_size(self) -> int:
        seconds = usual_seconds(self._objective.data) / self._n_folds
        size = min(_FIELD_SECONDS * self._workers / seconds, _LARGEST_FIELD)
        if self._budgeted:  # it may end at any time, so the first results must come soon
            size = min(size, self._at_first - self._left, _DRAW_AHEAD_ON_A_BUDGET)
        return max(int(size), 1 if self._budgeted else 4 * self._workers)

    def _enter(self, in_fields: bool) -> None:
        """Make a leg of new candidates."""
        folds = self._first_folds
        if self._sampler.adaptive:
            size = self._sampler.total // (_ADAPTIVE_LEGS * self._workers)
            size = max(1, min(size, _LONGEST_ADAPTIVE_LEG, self._leg_size(self._left, folds)))
        elif in_fields:  # all must end before the next stage, so none may be long
            size = min(self._leg_size(math.ceil(self._field / 2), folds), self._places)
        else:
            size = self._leg_size(self._left, folds)
        if not self._chains:
            self._draw(size)
        # A chain's rest comes last, so that what it starts from is in the store by then.
        if candidates := _take(self._chains, size, rest_behind=3 * (self._workers - 1)):
            self._left -= len(candidates)
            self._places -= len(candidates)
            trials = [Trial(each, [_UNSOLVED] * self._n_folds) for each in candidates]
            self._add(trials, folds)

    def _go_on(self, in_fields: bool) -> None:
        """Take the trials that are between two stages to the next, or out of the race."""
        race, trials, self._between, self._places = self._race, self._between, [], 0
        assert race is not None
        if in_fields and race.leader is None and (favourites := race.favourites(trials)):
            self._between = [trial for trial in trials if trial not in favourites]
            while favourites[0].planned < self._n_folds:
                self._share(favourites, race.stage(favourites[0].planned))
            return
        if beaten := [trial for trial in trials if race.is_beaten(trial)]:
            self._prune(beaten)
            self.learn([trial.result for trial in beaten if trial.result is not None])
        going = (trial for trial in trials if trial.result is None)
        for group in groups(going, lambda trial: trial.planned):
            self._share(group, race.stage(group[0].planned))

    def _share(self, trials: list[Trial], folds: range) -> None:
        by_number = {trial.candidate.number: trial for trial in trials}
        chains = _make_chains([trial.candidate for trial in trials], costly_first=True)
        size = self._leg_size(len(trials), folds)
        while candidates := _take(chains, size, rest_behind=0):
            self._add([by_number[each.number] for each in candidates], folds)

    def _add(self, trials: list[Trial], folds: range) -> None:
        for trial in trials:
            trial.planned = folds.stop
        self._due.append((trials, folds))

    def _leg_size(self, count: int, folds: range) -> int:
        """As long as can be, for the warm starts, while `count` candidates keep workers busy."""
        data, at_once = self._objective.data, self._workers / len(folds)
        size = min(
            _LEG_SECONDS / usual_seconds(data) * self._n_folds / len(folds),
            _LEG_BYTES / (24 * data.n_rows * len(folds)),
            count / (1.5 * at_once) if at_once > 1 else count,
        )
        return max(1, math.ceil(min(size, _LONGEST_LEG)))

    def _draw(self, size: int) -> None:
        if not self._sampler.adaptive:
            short = self._budgeted and self._sampler.name != "grid"
            size = _DRAW_AHEAD_ON_A_BUDGET if short else _DRAW_AHEAD
        drawn = list(itertools.islice(iter(self._sampler.ask, None), size))
        self._exhausted = len(drawn) < size
        candidates = [
            self._objective.resolver.resolve(params, next(self._numbers)) for params in drawn
        ]
        # Costly ones first leave no worker idle at the end. Cheap ones first get more done on a
        # budget, and give a race of several fields a leader by which to drop the costly ones.
        several = self._race is not None and len(candidates) > self._places
        self._chains = _make_chains(candidates, costly_first=not (self._budgeted or several))

    def _make_leg(self, trials: list[Trial], folds: range) -> Leg:
        # Threads change the last digits too, so they are planned: for a search too small to keep
        # all workers busy, and for the last trial of one that has fewer folds than workers.
        is_last = self._race is None and not self._has_candidates and len(trials) == 1
        at_once = (1 if is_last else max(self._at_first, 1)) * self._n_folds
        trials, tasks, sources = plan_warm_starts(trials, folds, self.store)
        return Leg(trials, folds, tasks, sources, threads=max(1, self._workers // at_once))


def _take(chains: list[Chain], size: int, rest_behind: int) -> list[Candidate]:
    """A part of the first chain, or as many whole chains as fit."""
    if not chains:
        return []
    chain = chains.pop(0)
    parts = math.ceil(len(chain) / size)
    candidates = [chain.popleft() for _ in range(math.ceil(len(chain) / parts))]
    while chain and len(candidates) < _LONGEST_LEG and chain[0].is_attached_to(candidates[-1]):
        candidates.append(chain.popleft())
    if chain:
        chains.insert(rest_behind, chain)
    while not chain and chains and len(candidates) + len(chains[0]) <= size:
        candidates += chains.pop(0)
    return candidates


def _make_chains(candidates: list[Candidate], costly_first: bool) -> list[Chain]:
    """Group by kernel matrix. Those that share theirs with too few join others of a near γ."""
    chains, loners = [], []
    for group in groups(candidates, lambda candidate: candidate.kernel):
        if len(group) >= _SHORTEST_PATH:
            chains.append(_walk(group))
        else:
            loners += group
    for family in groups(loners, lambda candidate: candidate.place.family):
        family.sort(key=lambda candidate: candidate.place.point[1])
        # Strips of √n make the steps in C and in γ about equally short.
        size = math.ceil(math.sqrt(len(family)))
        strips = (family[first : first + size] for first in range(0, len(family), size))
        chains += [sorted(strip, key=_point) for strip in strips]
    return list(map(deque, sorted(chains, key=_cost, reverse=costly_first)))


def _walk(group: list[Candidate]) -> list[Candidate]:
    """One C path after another, where there are paths. A change of ridge costs the most."""
    group = sorted(group, key=lambda candidate: (candidate.place.point[2], candidate.place.point))
    paths = groups(group, lambda candidate: candidate.path)
    if len(group) < _SHORTEST_PATH * len(paths):
        return group
    # A wide tube is the cheaper to solve cold.
    return [candidate for path in reversed(paths) for candidate in path]


def _point(candidate: Candidate) -> tuple[float, ...]:
    return candidate.place.point


def _cost(chain: list[Candidate]) -> float:
    """Ranks only: the time of a solve grows with both C and γ."""
    return max(candidate.place.point[0] for candidate in chain) + chain[0].place.point[1]
