# @package _global_
data_kind: { model: no data }
model:
  _target_: sgmcmc.Density
  log_prob:
    _target_: sgmcmc.DoubleWell
  start: [0.0]
  spread: 1.5
  gradient_noise: 0.0  # its variance
tuned:
  steps: 10000
  small: true
  chains: 16
  lr: { sgd: 0.01, sgd_momentum: 0.005 }
