# @package _global_
data_kind: { model: no data }
model:
  _target_: sgmcmc.Density
  log_prob:
    _target_: sgmcmc.GaussianGrid
  start: [0.0, 0.0]
  spread: 10.0
  gradient_noise: 0.0  # its variance
tuned:
  steps: 10000
  small: true
  chains: 16
  lr: { sgd: 0.003, sgd_momentum: 0.001, csgld: 0.09, csghmc: 0.03 }
