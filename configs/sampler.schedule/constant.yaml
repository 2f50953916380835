_target_: sgmcmc.Constant
warm_start: ${tuned.warm_start}  # steps without noise
