"""Finds the GEMMs of an FX graph and their fusions, and rewrites it."""
