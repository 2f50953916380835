# @package _global_
defaults:
  - override /data: line
  - override /model.prior: gaussian

data_kind: { model: a table }
model:
  _target_: sgmcmc.mlp
  dropout: ${tuned.dropout}
  hidden: [50]
  likelihood: null  # normal, student_t, heteroscedastic, poisson or negative_binomial
tuned:
  steps: 20000
  chains: 4
  missing: fill
  prior_std: ${oc.select:tuned.network_std,0.5}
  lr: { sgd: 0.001, sgd_momentum: 0.0003 }
