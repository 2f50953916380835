# @package _global_
defaults:
  - override /sampler: sgld

step_sizes: [0.18, 0.144, 0.1152, 0.09216, 0.073728, 0.05]
sampler:
  kernel: { lr: "${step_sizes.${row}}" }
