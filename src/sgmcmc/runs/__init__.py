"""A run folder: its files, samples and lock."""
