"""The benchmarks that scripts/benchmark.py runs. Each yields the rows of one table."""
