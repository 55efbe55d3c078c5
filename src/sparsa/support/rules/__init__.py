"""Structured descriptions of masks: a few kinds of leaf, combined with and, or and not."""

from sparsa.support.rules.axis import Axis
from sparsa.support.rules.base import Rule
from sparsa.support.rules.leaves import Band, Box, Documents, Lines
from sparsa.support.rules.logic import EVERYTHING, all_of, any_of, factors, negation
from sparsa.support.rules.predicate import Predicate
from sparsa.support.rules.sequences import Sequences

__all__ = [
    "EVERYTHING",
    "Axis",
    "Band",
    "Box",
    "Documents",
    "Lines",
    "Predicate",
    "Rule",
    "Sequences",
    "all_of",
    "any_of",
    "factors",
    "negation",
]
