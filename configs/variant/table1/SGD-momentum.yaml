# @package _global_
defaults:
  - override /sampler: sgd_momentum
  - override /sampler.schedule: cyclical

tuned: { steps: 40000, prior_precision: 60.0 }
sampler:
  kernel: { lr: 0.4 }
  schedule: { cycles: 1, shape: linear, exploration: 0.0 }
