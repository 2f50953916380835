_target_: sgmcmc.GaussianGamma
shape: 1.0
rate: 1.0
precision: ${tuned.prior_precision}  # at the start; for an optimiser, throughout
every: null  # steps between Gibbs steps; null is once an epoch
