# @package _global_
# Zhang et al.'s 25 Gaussians: the modes found by one chain and by four. Smaller: sampler.chains=40.
defaults:
  - override /model: gaussian_grid

figure: gaussian_grid
tuned: { steps: 50000, chains: 400 }
sampler: { burn_in: 0.0 }
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: gaussian_grid/SGLD,gaussian_grid/cSGLD
