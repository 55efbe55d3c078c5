"""Seeded inputs of the benchmark suites."""
