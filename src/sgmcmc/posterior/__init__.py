"""Stored samples put to use: draws, predictions and diagnostics."""
