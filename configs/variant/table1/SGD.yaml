# @package _global_
defaults:
  - override /sampler: sgd
  - override /sampler.schedule: cyclical

tuned: { steps: 40000, prior_precision: 60.0 }
sampler:
  kernel: { lr: 8.0 }
  schedule: { cycles: 1, shape: linear, exploration: 0.0 }
