"""Which entries of a sparse tensor are present, and the tables derived from that."""

from sparsa.pattern.pattern import Pattern

__all__ = ["Pattern"]
