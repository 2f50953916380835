# @package _global_
defaults:
  - parts/sampler

sampler:
  kernel:
    _target_: sgmcmc.Metropolis
    scale: null  # the proposal's sd; null adapts it in burn-in
