"""The solvers' tuned numbers."""

TINY = 64
FEW_COLUMNS = 48
