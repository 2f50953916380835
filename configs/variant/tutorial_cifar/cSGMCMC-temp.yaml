# @package _global_
defaults:
  - override /sampler: csgld

sampler:
  schedule: { exploration: 0.5 }
