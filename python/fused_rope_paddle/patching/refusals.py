"""Why a function, or one form of calling it, stays unfused. The messages go into the report."""

import textwrap


class Refusal(Exception):
    """It could not be compared with the kernel."""


class Mismatch(Refusal):
    """It ran, and does something else."""


def summary_of(error: Exception) -> str:
    """Without the hints and the C++ source line that Paddle adds."""
    first_line = str(error).strip().partition("\n")[0].partition(" (at ")[0]
    return f"{type(error).__name__}: {textwrap.shorten(first_line, 120)}"
