# @package _global_
sampler:
  kernel: { resample_every: 50 }
