# @package _global_
defaults:
  - override /sampler: sgld

tuned: { steps: "${budget}" }
sampler: { burn_in: 0.05, samples: 400 }
