# @package _global_
# Zhang et al.'s CIFAR-10 recipe, for a GPU. Its temperature is 1/50,000: a cold posterior, not the Bayesian one.
defaults:
  - override /model: cifar_resnet18
  - override /sampler: csgld

tuned:
  momentum: 0.1  # for sampler=csghmc
  lr: { csgld: 0.5, csghmc: 0.5 }
sampler:
  temperature: 2.0e-5
  samples: 12
  schedule: { cycles: 4, exploration: 0.9 }
