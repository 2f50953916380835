# @package _global_
defaults:
  - parts/sampler

sampler:
  kernel:
    _target_: sgmcmc.BAOAB
    lr: ${tuned.lr.sghmc}
    momentum: ${tuned.momentum}
