"""`sampler=auto`: a start, a mass and a step size from the curvature and the gradient noise."""
