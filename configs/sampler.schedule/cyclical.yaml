_target_: sgmcmc.Cyclical
cycles: 4
cycle_steps: null  # in place of cycles
exploration: 0.5
shape: cosine  # or linear
floor: 0.0
noise_throughout: null  # on only with Gibbs precisions
