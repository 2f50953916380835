"""What is sampled: priors, likelihoods, constraints, BayesianModule and Density."""
