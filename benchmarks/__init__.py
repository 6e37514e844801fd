"""Timings compared with upstream. docs/benchmarks.md has the method and the results."""
