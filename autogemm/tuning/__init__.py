"""Ranks, verifies and times candidates. Only the worker's modules import torch."""
