# @package _global_
# A Gaussian fitted to SGD's iterates after burn-in.
defaults:
  - parts/sampler
  - override /sampler.schedule: cyclical

sampler:
  temperature: 0.0
  chains: 1
  schedule: { cycles: 1, floor: 0.5, exploration: 0.0 }
  kernel:
    _target_: sgmcmc.SWAG
    lr: ${tuned.lr.sgd_momentum}
    momentum: ${tuned.momentum}
    rank: 20
