# @package _global_
defaults:
  - override /sampler: sghmc

sampler:
  burn_in: 0.0625
  samples: 750  # one an epoch after the 50th
  schedule: { warm_start: 100 }
