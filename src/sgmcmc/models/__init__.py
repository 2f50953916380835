"""BayesianModule and the bundled networks. They know no sampler."""
