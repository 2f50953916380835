# @package _global_
# Mean-field variational inference.
defaults:
  - parts/sampler
  - override /sampler.schedule: cyclical

sampler:
  temperature: 1.0
  chains: 1
  schedule: { cycles: 1, exploration: 0.0 }
  kernel:
    _target_: sgmcmc.VI
    lr: ${tuned.lr.sgd_momentum}
    momentum: ${tuned.momentum}
    initial_sd: 0.01
    sd_rate: 0.01
