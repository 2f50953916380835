# @package _global_
defaults:
  - override /sampler: csgld

sampler:
  samples: 37470  # 1,249 from each cycle: nearly every step with noise
  kernel: { lr: 0.09 }
  schedule: { cycles: 30, exploration: 0.25 }
