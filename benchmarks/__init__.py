"""Benchmarks of sparsa beside its peers: `python -m benchmarks <suite>`."""
