"""Benchmarks: kubexm and its peers side by side. `tests/bench/run --help` lists them."""
