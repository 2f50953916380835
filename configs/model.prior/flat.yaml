_target_: sgmcmc.Flat
