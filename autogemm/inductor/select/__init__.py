"""Decides by timing: whether to fuse, and whose kernel runs."""
