# @package _global_
defaults:
  - override /data: mnist
  - override /model.prior: gaussian

data_kind: { model: 28 × 28 images }
model:
  _target_: sgmcmc.mnist_bnn
  dropout: ${tuned.dropout}
tuned:
  epochs: 100
  prior_std: [0.45, 3.5]
  momentum: 0.99
  lr: { sgd: 2.0, sgd_momentum: 0.1, sgld: 4.0, sghmc: 0.1, psgld: 2.0 }
