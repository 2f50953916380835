"""The Sampler callback, its two sources of gradients, and what it reads from a module's loss and loader."""
