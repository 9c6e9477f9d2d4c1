"""A module of a user's own, which holds a QuantizedWeight."""

import torch

import autogemm


class Layer(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return autogemm.linear(x, self.weight)
