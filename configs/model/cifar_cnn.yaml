# @package _global_
defaults:
  - override /data: cifar10
  - override /model.prior: gaussian

data_kind: { model: 32 × 32 colour images }
model:
  _target_: sgmcmc.cifar_cnn
  dropout: ${tuned.dropout}
tuned:
  epochs: 40
  prior_std: [0.21, 0.12, 0.19, 0.11]  # as std=auto finds them
  lr: { sgd: 0.03, sgd_momentum: 0.005, sgld: 0.05, sghmc: 0.01, csgld: 0.1, csghmc: 0.03, psgld: 0.02 }
