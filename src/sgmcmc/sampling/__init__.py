"""The run itself, free of Lightning, and the Sampler callback with its two gradient sources."""
