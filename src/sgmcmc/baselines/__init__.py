"""Approximations to compare the samplers with."""
