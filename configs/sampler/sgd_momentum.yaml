# @package _global_
defaults:
  - parts/sampler

sampler:
  temperature: 0.0
  chains: 1
  kernel:
    _target_: sgmcmc.SGD
    lr: ${tuned.lr.sgd_momentum}
    momentum: ${tuned.momentum}
