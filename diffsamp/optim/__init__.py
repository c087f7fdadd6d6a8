"""Multiplicative SGD: the gradient noise of batch size m, on batches of any size n ≥ m."""

from diffsamp.optim.msgd import MSGD
from diffsamp.optim.processes import gaussian_sgd, gradient_descent, gradient_flow, sde
from diffsamp.optim.replicas import ReplicaMSGD, Replicas
from diffsamp.optim.weighting import attach, msgd_mean
from diffsamp.optim.weights import LAWS, sample_weights

__all__ = [
    "LAWS",
    "MSGD",
    "ReplicaMSGD",
    "Replicas",
    "attach",
    "gaussian_sgd",
    "gradient_descent",
    "gradient_flow",
    "msgd_mean",
    "sample_weights",
    "sde",
]
