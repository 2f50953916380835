# @package _global_
defaults:
  - parts/sampler

sampler:
  kernel:
    _target_: sgmcmc.SGHMC
    lr: ${unless:${.epsilon},${tuned.lr.sghmc}}
    momentum: ${unless:${.friction},${tuned.momentum}}
    noise_estimate: 0.0  # the gradient noise's variance, or "fisher"
    resample_every: null
    # The paper's ε, C and B̂, in place of the first three.
    epsilon: null
    friction: null
    b_hat: null
