# @package _global_
defaults:
  - override /sampler: sghmc

step_sizes: [0.05, 0.018, 0.00648, 0.0023328, 0.000839808, 0.05]
momenta: [0.95, 0.97, 0.982, 0.9892, 0.99352, 0.965]
sampler:
  kernel: { lr: "${step_sizes.${row}}", momentum: "${momenta.${row}}" }
