"""What all subcommands share about the terminal."""

import re

INTERRUPTED = 130  # the shell's exit status for Ctrl-C


def printable(text: str) -> str:
    """One line without control characters, so that a column's name cannot drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)
