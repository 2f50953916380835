# @package _global_
defaults:
  - override /sampler: sgd
  - override /sampler.schedule: cyclical

sampler:
  schedule: { cycles: 1 }
