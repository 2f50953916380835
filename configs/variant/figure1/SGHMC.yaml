# @package _global_
defaults:
  - override /sampler: sghmc

tuned: { steps: 5000 }
sampler:
  kernel: { epsilon: 0.1, friction: 3.0, b_hat: 0.2, resample_every: 50 }
