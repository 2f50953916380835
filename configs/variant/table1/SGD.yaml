# @package _global_
defaults:
  - override /sampler: sgd
  - override /sampler.schedule: polynomial

tuned: { steps: 60000 }
sampler:
  schedule: { power: 1.0, offset: 5000 }
