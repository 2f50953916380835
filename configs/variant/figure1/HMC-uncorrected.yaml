# @package _global_
defaults:
  - override /sampler: hmc

sampler:
  kernel: { epsilon: 0.1, leapfrog_steps: 50, correction: false }
