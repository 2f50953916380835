# @package _global_
# Independent optimisers, each from its own start. Its gradients are four times one chain's.
defaults:
  - parts/sampler
  - override /sampler.schedule: cyclical

sampler:
  temperature: 0.0
  chains: 4
  schedule: { cycles: 1 }
  kernel:
    _target_: sgmcmc.SGD
    lr: ${tuned.lr.csghmc}
    momentum: ${tuned.momentum}
