"""Why a function, or one form of calling it, stays unfused. The messages go into the report."""


class Refusal(Exception):
    """It could not be compared with the kernel."""


class Mismatch(Refusal):
    """It ran, and does something else."""
