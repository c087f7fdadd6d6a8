"""Measuring samplers: converged references, peers, errors and time."""
