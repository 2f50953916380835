# @package _global_
# Samplers and baselines on one model, at one budget of gradients. Then: sgmcmc report SWEEP --out report.html
# The report picks each method's step size on validation data.
defaults:
  - override /model: mnist_bnn

budget: 100  # epochs, shared among a method's chains
tuned:
  network_std: 0.5  # one posterior for all
  epochs: ${share:${budget},${sampler.chains}}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      lr_factor: 1,0.3,3
      sampler: sgd,sgld,csgld,csghmc,auto,ensemble,snapshot,swag,vi,dropout
