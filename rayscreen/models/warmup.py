"""Compile the solver once, before workers start, so that each of them loads it from disk."""

from collections.abc import Callable


def compile_solver(announce: Callable[[str], None] = print) -> None:
    """Load the compiled solver, or compile it, with a message, if this is the first run."""
