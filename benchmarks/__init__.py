"""Benchmark suites; run one with ``python -m benchmarks <suite>``."""
