# @package _global_
defaults:
  - override /sampler: sgd

tuned: { prior_precision: 3.0 }
sampler: { burn_in: 0.0, samples: 100 }  # iterates, for the curve
