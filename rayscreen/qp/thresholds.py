"""The solvers' tuned numbers and rules of thumb. They set what a solve costs, never its answer.

`n` counts a problem's samples. Times are nanoseconds on one core. Allowances for rounding are not
tuned, and stand beside the arithmetic that they guard.
"""

from rayscreen.compiled.jit import leaf

# Giving up. Larger limits waste time on hopeless problems, and smaller ones abandon slow ones.

MOST_STEPS, MOST_STEPS_A_ROW = 20_000_000, 1000  # whichever is more, without `max_iter`
MOST_ROUNDS = 1000  # and one more for each sample
PROGRESS = 0.9  # a round must leave less than this share of the least violation so far
PATIENCE, WHOLE_PATIENCE = 8, 4  # rounds without progress; fewer where each is a full solve
# Rounding error above this many tolerances and this share of p voids a check of (2).
NOISE_TOLS, NOISE_SHARE = 10, 0.01

# Between two looks at the deadline from within compiled code, each of which waits for the GIL.
WATCH = 10_000_000

# Full precision, which costs little on few samples.

TINY = 64
POLISH_SMO_STEPS, POLISH_NEWTON_STEPS = 5000, 50

# Starts.

POOR_START = 1 / 22  # if the objective wants less of a start than this, zero is the better one
BINDING_BOX = 0.1  # with less of the support at a bound, scaling a start by C/C₀ overshoots
SUBSAMPLE = 4  # one row in so many starts a large cold solve: fewer predict the states less well
SUBSAMPLE_TOL = 0.1  # in deviations of p; a finer solve predicts no better
SUBSAMPLE_MOST_FREE = 1 / 3  # of its support; with more, the predicted states mislead

# Screening.

WORTH_SCREENING = 0.15  # the share of samples in reach that repays the rule's passes
CENTRE_ROWS = 16  # more give a tighter (4), at a kernel row each
INTERCEPT_BISECTIONS = 16  # more give a tighter (5), at a pass each


@leaf
def dwarfs_screening(rows: int, steps: int, n: int) -> bool:
    """Whether a round was so costly that screening before the next is as good as free."""
    return rows * (rows + steps) > 2000 * (n + 2000)


# Kernel entries: memory against computing them again.

SMALL_MATRIX_BYTES = 10 << 20  # fits the processor's caches, so is computed whole
PATH_MATRIX_BYTES = 128 << 20  # is computed whole if it will serve several values of C
MOSTLY_FREE = 0.3  # with this share of a start free, a working set would be the whole matrix
LARGEST_SUBMATRIX = 2000  # rows; a larger one repays computing only the entries that it needs
CHEAP_ENTRY = 0.35  # nanoseconds a byte, below which an entry is not worth keeping
LEAST_STORED = 1 / 3  # keeping a smaller share of compiled rows gains less than larger sets do
FEW_ROWS = 32  # do not repay the reordering that symmetry needs
FEWER_ROWS = 0.6  # what a rescaled or fresh product must cut the rows to, as it rounds anew
MOST_SUMMED = 6.0  # times a fresh product's squared rounding error, before one is computed

# Working sets. Larger ones cost entries and slower steps, and smaller ones cost rounds.

FEW_SAMPLES = 64  # cost less than the round that lacking them would add
SET_OVERHEAD = 100  # the samples that a set's fixed costs amount to
SET_SHORTFALL = 1 / 8  # a set may lack this share, which shortens the search for its threshold
LEAST_SET_LIMIT = 2048  # rows that a set may have, however small the memory budget
ROOM_FOR_VIOLATORS = 256  # without it, the free samples are taken in shares
SHARE_FOR_VIOLATORS = 1 / 3  # of a set, when they are
LARGEST_KEPT = 8000  # a larger guided set is too costly to carry into the next round
NOISE_FLOOR = 0.14  # deviations of p in a typical residual, which a close fit would take to zero


def extra_rows(free: int, violators: float, n: int, by_admm: bool, guided: bool) -> int:
    """A set's samples besides the free ones. A neighbour's residuals earn it a wider margin."""
    margin = 1.5 * free + 0.15 * n if guided else 0.1 * free + 0.015 * n
    if by_admm:  # its set is solved further, so more samples come to violate
        violators *= 1.5
    elif not guided:  # far from the optimum, most violators are passing ones
        violators = min(violators, 500 + free + 0.03 * n)
    most = LEAST_SET_LIMIT + free / 2 + (min(0.2 * n, 4000) if guided else 0.02 * n)
    return int(min(FEW_SAMPLES + violators + margin, most))


def is_nearly_all(rows: int, n: int) -> bool:
    """A whole block also serves later rounds, but much fresh memory is slow to touch."""
    return rows > (0.55 if n < 5000 else 0.85) * n


def whole_extra_rows(free: int, violators: int, n: int, rounds: int) -> int:
    """As `extra_rows`, where a round is a full solve and so there must be few."""
    return (FEW_SAMPLES + free + 2 * violators + n // 8) << min(rounds, 4)


# How far a set is solved, as a share of its violation. Further is wasted if the set was wrong.

ADMM_SET_TOL, SMO_SET_TOL = 0.02, 0.09  # ADMM's factor makes further steps cheap
SHARE_TOL = 0.03  # for a share of the free samples
# For the sets within a block: the first, or all of it, is likelier to be right than the others.
FIRST_INNER_TOL, INNER_TOL = 0.013, 0.06
# Tolerances within which a goal gives way to the final one, to spare a round or an inner set.
NEAR_TOL, INNER_NEAR_TOL = 3, 6
FINAL_TOL = 0.9  # tolerances, with room for the rounding of the check

# SMO.

SINGLE_SWEEPS = 8  # single steps a sample, after which pair steps get a turn
LEAST_SLOPE = 0.45  # tolerances; a pair with less gives way to the worst one, which ends sooner
INNER_EXTRA_A_FREE = 0.16  # further samples in a set within a set, for each free one
LARGEST_COPY = 4096  # a larger set within a set fits no cache either
WORTH_PADDING = 256  # rows up to which a whole block is copied for that alone
WORTH_COPYING = 0.55  # of a block; a larger set saves too little on each step


@leaf
def overshoot(rows: int) -> float:
    """Stepping past a pair's minimum saves steps, the more so in a large set. 2 gains nothing."""
    return 1.3 + 0.3 * min(rows / 4000, 1.0)


@leaf
def inner_extra_rows(rows: int) -> int:
    """As `extra_rows`, for the sets within a block."""
    return 30 + rows // 12


@leaf
def round_steps(rows: int) -> int:
    """Few enough to notice a deadline, and to change to ADMM in good time."""
    return min(7 * rows + 4000, 10**9 // rows)


# SMO or ADMM. The more samples are free, the more ADMM's factor costs.


@leaf
def has_large_multipliers(pull: float, noise: float, free: int, n: int) -> bool:
    """`pull` is a typical |aᵢ|Qᵢᵢ. On few samples, ADMM's fixed costs count too."""
    return pull > (10.5 + free / 21 + ADMM_OVERHEAD / n) * noise


@leaf
def smo_cost(steps: int, free: int) -> float:
    return steps * (free + SET_OVERHEAD)


@leaf
def admm_cost(free: int) -> float:
    core = free + SET_OVERHEAD
    return (core / 600 + 3) * core**2


@leaf
def few_violators(free: int, large: bool) -> float:
    """With more, SMO moves them to their bounds for less than ADMM would."""
    return (1000 if large else FEW_SAMPLES) + 0.2 * free


ADMM_OVERHEAD = 7000
SLOW_SMO = 10  # times ADMM's cost, after which SMO gives way however near the end seems
NEARLY_SOLVED = 35  # tolerances, from which SMO may finish for less than a factor costs

# ADMM.

RELAXATION = 1.7  # in (A3); it converges below 2
ADMM_TOL = 1.65  # tolerances, halved for each attempt; SMO does the rest
ADMM_SURPLUS, ADMM_PROGRESS = 0.4, 0.9  # it goes on to this share while errors fall that fast
FINISHING_SWEEPS, FINISHING_EXTRA = 8, 44  # SMO's steps a core sample, and its further samples
# Steps between revisions of the core: few while this share of it waits outside.
FEW_ADMM_STEPS, MANY_ADMM_STEPS, MANY_VIOLATORS = 5, 16, 0.024
MOST_REVISIONS = 100
TAME_RESIDUAL = 0.7  # typical residuals; a sample that brought more would take many steps to settle
PLAINLY_WRONG = 0.5  # typical residuals of violation, from which a guided sample jumps at once
WORTH_JOINING = 0.35  # of the goal; a sample that violates less is left to SMO
LATE = 0.1  # violators a sample, and error in typical residuals, below which states have settled
SETTLED = 0.05  # of a typical residual and |aᵢ|: nearer samples stay in a new core
CONTRAST = 46  # κ of (A4): more is nearer to Newton steps, and slower to mend a wrong state
# In (A4): the weights of a typical |aᵢ| beside a free sample's own slack, and of a typical residual
# for any other sample.
EARLY_SIZE, LATE_SIZE, BOUND_NOISE = 0.7, 0.1, 0.7


@leaf
def guided_newcomers(violators: int, free: int, n: int) -> int:
    """A first core's samples besides the free ones, by a neighbour's residuals."""
    margin = n // 32
    return FEW_SAMPLES // 2 + margin + min(4 * violators // 5, free + margin)


@leaf
def newcomers(violators: int, members: int) -> int:
    """Few at a time: once the worst have moved, most of the others no longer violate."""
    return 8 + min(5 * violators // 8, FEW_SAMPLES + members // 25)


@leaf
def settled_margin(noise: float, error: float) -> float:
    """By how much a sample must meet (2) to leave the core; less as the steps converge."""
    return 2 * SETTLED * min(noise, 2.5 * error + SETTLED * noise)


@leaf
def _factor_cost(rows: int) -> float:
    return (rows / 240 + 0.5) * rows * rows + 8000


@leaf
def _step_cost(rows: int) -> float:
    return (0.075 * rows + 4) * rows


@leaf
def is_worth_refactoring(count: int, kept: int, new: int, steps: int) -> bool:
    """Whether a smaller core repays its factor soon, or the steps on this one have stalled."""
    afresh = _factor_cost(kept + new)
    extended = _factor_cost(count + new) - _factor_cost(count)
    saved = 16 * (_step_cost(count + new) - _step_cost(kept + new))
    stalled = steps * _step_cost(count) > 1.6 * afresh
    return kept > 0 and (afresh < extended + saved or stalled)


# The linear path.

FEW_COLUMNS = 48  # up to which a Newton step costs about a pass of coordinate descent
LARGEST_SYSTEM = 2000  # above it, conjugate gradients replace the Cholesky factor
CG_TOL, MOST_CG_STEPS = 1e-6, 500  # rougher steps are cheaper, but more are needed
FIRST_SIGMA = 24  # a residual of 1/24 of the violation then moves a variable across its box
WIDE_SIGMA = 30  # over the mean Qᵢᵢ: the most with many columns
SIGMA_GROWTH = 6.0  # more takes fewer rounds, of more steps
MOST_NEWTON_ROUNDS, MOST_NEWTON_STEPS = 200, 200  # the steps are those of one round
NEWTON_TOL, NEWTON_PROGRESS = 0.1, 0.25  # refine to this many tolerances, while errors fall so fast
LINE_SEARCH_TOL = 1e-3  # of the first slope; a rougher search costs Newton steps
LINE_SEARCH_REACH, MOST_LINE_STEPS = 1e3, 80  # its longest leap, as a factor, and its trials
EPOCH_SWEEPS = 10  # visits to each variable before shrinking is undone and (2) is checked
EPOCH_TOL = 0.25  # tolerances, as a pass sees stale residuals
LEAST_EPOCHS, MOST_EPOCHS, MOST_PASSES = 3, 300, 1000  # the passes are those of one epoch
VISIT_COST = 30  # entries that a visit to a row amounts to, even an empty one
EQUALITY_PENALTY = 0.25  # ρ of (10) over the mean Qᵢᵢ: more holds Σa better, but shortens steps

# cvxopt.

MOST_CVXOPT_ROWS = 8192  # its dense matrices take gigabytes beyond that
MOST_CVXOPT_STEPS = 100
MENDING_STEPS = 200  # of SMO for each sample, after rounding onto the bounds
