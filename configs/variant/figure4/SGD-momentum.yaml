# @package _global_
defaults:
  - override /sampler: sgd_momentum

sampler:
  burn_in: 0.0
  samples: 100  # iterates, for the curve
  kernel: { lr: 0.3, momentum: 0.9 }
