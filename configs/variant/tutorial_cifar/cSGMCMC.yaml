# @package _global_
defaults:
  - override /sampler: csgld

sampler:
  burn_in: 0.125
