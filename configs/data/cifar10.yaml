# @package _global_
data_kind: { data: 32 × 32 colour images }
data:
  _target_: sgmcmc.CIFAR10
  batch_size: 64
  augment: false
