# @package _global_
defaults:
  - override /sampler: sgld

sampler:
  kernel: { lr: 0.6 }
