# @package _global_
# The warm-up chooses whatever is null. For a schedule of your own, add sampler.schedule=cyclical, say.
defaults:
  - parts/sampler
  - override /sampler.schedule: null

tuned:
  network_std: auto  # for a network that has no scales of its own
sampler:
  chains: null
  kernel:
    _target_: sgmcmc.Auto
    lr: null
    momentum: null
