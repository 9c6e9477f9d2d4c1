"""Loads and launches built kernels, and picks one for each call. Nothing here compiles or times."""
