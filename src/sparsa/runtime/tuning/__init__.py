"""Opt-in timing of a kernel's candidates, and the memory of which won."""
