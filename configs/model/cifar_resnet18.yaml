# @package _global_
defaults:
  - override /data: cifar10
  - override /model.prior: gaussian

data_kind: { model: 32 × 32 colour images }
model:
  _target_: sgmcmc.cifar_resnet18
data:
  augment: true
tuned:
  epochs: 200
  prior_std: 0.2
  lr: { sgd: 0.1, sgd_momentum: 0.01, csgld: 0.5, csghmc: 0.05 }
