# @package _global_
sampler:
  kernel: { friction: 3.0, b_hat: 0.0125 }
