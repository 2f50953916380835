_target_: sgmcmc.Gaussian
std: ${tuned.prior_std}
mean: 0.0  # or "initial"
