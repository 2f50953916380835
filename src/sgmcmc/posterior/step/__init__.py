"""Predicting through a module's own training_step, and reading the predictive distributions from its loss."""
