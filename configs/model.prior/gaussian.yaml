_target_: sgmcmc.Gaussian
std: ${tuned.prior_std}  # a number, a list with one for each layer, auto or fan_in
mean: 0.0  # or "initial"
