"""Stochastic depth, reference networks that use it, and their training."""

from .depth import StochasticDepth, linear_survival
from .digits import Digits, split_digits, train_digits
from .networks import MLP, ResNet
from .training import train

__all__ = [
    "MLP",
    "Digits",
    "ResNet",
    "StochasticDepth",
    "linear_survival",
    "split_digits",
    "train",
    "train_digits",
]
