"""Gathering from and scattering to a sparse tensor, through a sparse index."""
