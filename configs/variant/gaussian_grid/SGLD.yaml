# @package _global_
defaults:
  - override /sampler: sgld
  - override /sampler.schedule: polynomial

sampler:
  samples: 50000
  kernel: { lr: 0.05 }
  schedule: { power: 0.55, offset: 1 }
