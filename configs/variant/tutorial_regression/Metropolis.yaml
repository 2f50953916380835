# @package _global_
defaults:
  - override /sampler: metropolis

sampler:
  kernel: { scale: 0.02 }
