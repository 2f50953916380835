# @package _global_
data_kind: { data: 28 × 28 images }
data:
  _target_: sgmcmc.MNIST
  batch_size: 500
