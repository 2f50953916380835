# @package _global_
defaults:
  - override /sampler: sghmc

tuned: { steps: "${budget}" }
sampler: { burn_in: 0.05, samples: 400 }
