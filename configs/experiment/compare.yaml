# @package _global_
# Samplers and baselines on one model, at one budget of gradients. Then: sgmcmc report SWEEP --out report.html
# Each step size is the model's usual one; to pick them on validation data, see docs/report.md.
defaults:
  - override /model: mnist_bnn

budget: 100  # epochs, shared among a method's chains
tuned:
  epochs: ${share:${budget},${sampler.chains}}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampler: sgd,sgld,csgld,csghmc,auto,ensemble,snapshot,swag,vi,dropout
