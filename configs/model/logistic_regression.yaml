# @package _global_
defaults:
  - override /data: blobs
  - override /model.prior: gaussian

data_kind: { model: a table }
model:
  _target_: sgmcmc.linear_model
tuned:
  steps: 5000
  small: true
  chains: 16
  task: classification
  prior_std: 2.5  # on standardised columns
  lr: { sgd: 0.1, sgd_momentum: 0.02 }
