"""Problem (1) handed to cvxopt."""

from typing import Any

import cvxopt
import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.gram import StoredGram
from rayscreen.qp.optimality import make_feasible
from rayscreen.qp.problem import Array, Iterate, Options, Problem
from rayscreen.qp.smo import Selection, Subproblem, descend
from rayscreen.qp.working_set import WholeMethod, restricted


class CvxoptMethod(WholeMethod):
    """cvxopt's interior-point solver."""

    def _solve(
        self, problem: Problem, rows: Array, point: Iterate, options: Options
    ) -> tuple[Array, int]:
        if len(rows) > tuned.MOST_CVXOPT_ROWS:
            raise RayscreenError(
                f"solver='cvxopt' takes at most {tuned.MOST_CVXOPT_ROWS:,} rows, "
                f"not {len(rows):,}: use solver='auto'"
            )
        gram = StoredGram(problem.gram.block(rows))
        problem, total = restricted(problem, gram, rows, point), point.a[rows].sum()
        a, steps = _interior_point(problem, total, options)
        # Rounding an interior point onto its bounds disturbs (2) a little; mend that.
        make_feasible(a, problem.lo, problem.hi, problem.equality, total)
        r, used = problem.p - gram.times(a), np.empty(len(a), np.bool_)
        terms = problem.lo, problem.hi, problem.epsilon, problem.equality
        block, every_row = Subproblem(gram.matrix, r, a, *terms), Selection(r, 0, used, gram.matrix)
        descend(block, every_row, options.tol, tuned.MENDING_STEPS * len(a))
        return a, steps


def _interior_point(problem: Problem, total: float, options: Options) -> tuple[Array, int]:
    """The solution, with Σa = total if there is an equality, and the steps taken.

    A sample whose box spans zero is split into a positive and a negative part, which makes
    ε‖a‖₁ linear. Each part is measured as a share of its bound.
    """
    rising, falling = np.flatnonzero(problem.hi > 0), np.flatnonzero(problem.lo < 0)
    owner = np.concatenate([rising, falling])
    bound = np.concatenate([problem.hi[rising], problem.lo[falling]])
    size, unit = len(owner), np.abs(bound).max()
    quadratic = problem.gram.block(owner) * np.outer(bound, bound) / unit
    # Rounding can leave Q slightly indefinite, which cvxopt's Cholesky factorisation refuses.
    quadratic[np.diag_indices(size)] *= 1 + 1e-13
    linear = (problem.epsilon * np.abs(bound) - problem.p[owner] * bound) / unit
    box = cvxopt.spmatrix([-1.0] * size + [1.0] * size, range(2 * size), [*range(size)] * 2)
    limits = cvxopt.matrix(np.repeat([0.0, 1.0], size))
    equality = [cvxopt.matrix(bound[None] / unit), cvxopt.matrix(total / unit)]
    terms = [cvxopt.matrix(quadratic), cvxopt.matrix(linear), box, limits]
    answer, steps = _interior_steps(terms + (equality if problem.equality else []), options)
    share = np.asarray(answer["x"]).ravel().clip(0, 1)
    # An interior point only nears its bounds; those whose multiplier is the larger are active.
    at_zero, at_bound = (np.asarray(answer["z"]) > np.asarray(answer["s"])).reshape(2, size)
    share = np.where(at_zero, 0.0, np.where(at_bound, 1.0, share))
    solution = np.bincount(owner, share * bound, len(problem.p))
    return solution, steps


def _interior_steps(terms: list[Any], options: Options) -> tuple[dict[str, Any], int]:
    """cvxopt's answer and its steps, taken one to a call, as a call cannot be interrupted."""
    settings = {
        "show_progress": False,
        "maxiters": 1,
        "abstol": min(options.tol, 1e-3) ** 2 * 1e-3,
        "reltol": 1e-15,
        "feastol": 1e-9,
    }
    answer, steps = None, 0
    while steps < min(tuned.MOST_CVXOPT_STEPS, options.max_iter):
        try:
            answer = cvxopt.solvers.qp(*terms, initvals=answer, options=settings)
        except ValueError:
            # Its system is singular: near the optimum from rounding, at the start from Q itself.
            break
        steps += 1
        if answer["status"] == "optimal" or options.expired():
            break
    if answer is None:
        raise RayscreenError(
            "solver='cvxopt' needs a positive semidefinite kernel matrix: use solver='auto'"
        )
    return answer, steps
