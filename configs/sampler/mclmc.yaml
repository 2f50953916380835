# @package _global_
# Every step reads all the data.
defaults:
  - parts/sampler
  - override /sampler.schedule: null

sampler:
  chains: null
  kernel:
    _target_: sgmcmc.MCLMC
    energy_error: null  # with a number there is no accept step; up to 0.0005 the bias is small
