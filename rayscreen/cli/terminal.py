"""What all subcommands share about the terminal."""

import re
from collections.abc import Mapping

INTERRUPTED = 130  # the shell's exit status for Ctrl-C


def printable(text: str) -> str:
    """One line without control characters, so that a column's name cannot drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def show_params(params: Mapping[str, object]) -> str:
    return " ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in params.items()
    )


def show_score(score: float) -> str:
    return f"{score:,.0f}" if 1e4 <= abs(score) < 1e9 else f"{score:.5g}"
