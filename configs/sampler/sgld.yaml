# @package _global_
defaults:
  - parts/sampler

sampler:
  kernel:
    _target_: sgmcmc.SGLD
    lr: ${tuned.lr.sgld}
    noise_estimate: 0.0  # the gradient noise's variance, or "fisher"
