# @package _global_
defaults:
  - override /data: line
  - override /model.prior: flat

data_kind: { model: a table }
model:
  _target_: sgmcmc.linear_model
  likelihood: null  # normal, student_t, heteroscedastic, poisson or negative_binomial
tuned:
  steps: 5000
  small: true
  chains: 16
  task: regression
  lr: { sgd: 0.03, sgd_momentum: 0.01, sgld: 0.02, sghmc: 0.005 }
