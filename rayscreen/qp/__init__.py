"""Problem (1) of docs/maths.md: its matrices, screening rules and solvers."""
