_target_: sgmcmc.Polynomial
power: 0.55
offset: 1000
warm_start: 0  # steps without noise
