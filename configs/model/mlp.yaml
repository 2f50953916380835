# @package _global_
defaults:
  - override /data: line
  - override /model.prior: gaussian

data_kind: { model: a table }
model:
  _target_: sgmcmc.mlp
  dropout: ${tuned.dropout}
  hidden: [50]
tuned:
  steps: 20000
  chains: 4
  missing: fill
  prior_std: 0.5
  lr: { sgd: 0.001, sgd_momentum: 0.0003 }
