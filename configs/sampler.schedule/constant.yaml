_target_: sgmcmc.Constant
warm_start: 0  # steps without noise
