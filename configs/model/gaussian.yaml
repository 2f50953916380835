# @package _global_
data_kind: { model: no data }
model:
  _target_: sgmcmc.Density
  log_prob:
    _target_: sgmcmc.CorrelatedGaussian
    correlation: 0.0
  start: [0.0]  # its length is the dimension
  spread: 1.5
  gradient_noise: 0.0  # its variance
tuned:
  steps: 10000
  small: true
  chains: 16
  lr: { sgd: 0.03, sgd_momentum: 0.01 }
