# @package _global_
defaults:
  - parts/sampler
  - override /sampler.schedule: cyclical

sampler:
  kernel:
    _target_: sgmcmc.SGLD
    lr: ${tuned.lr.csgld}
    noise_estimate: 0.0  # the gradient noise's variance, or "fisher"
