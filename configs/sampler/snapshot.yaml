# @package _global_
# The end of each of an optimiser's cycles.
defaults:
  - parts/sampler
  - override /sampler.schedule: cyclical

sampler:
  temperature: 0.0
  chains: 1
  schedule: { cycles: 4 }
  kernel:
    _target_: sgmcmc.SGD
    lr: ${tuned.lr.csghmc}
    momentum: ${tuned.momentum}
