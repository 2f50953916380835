# @package _global_
defaults:
  - parts/sampler

sampler:
  mass: diagonal
  kernel:
    _target_: sgmcmc.SGLD
    lr: ${tuned.lr.psgld}
    noise_estimate: 0.0  # the gradient noise's variance, or "fisher"
