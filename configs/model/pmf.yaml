# @package _global_
defaults:
  - override /data: movielens_1m
  - override /model.prior: gaussian_gamma

data_kind: { model: ratings }
model:
  _target_: sgmcmc.pmf
  rank: 20
  noise:
    _target_: sgmcmc.GaussianGamma
    precision: 16.0
    every: 200  # each redraw reads all the data
tuned:
  epochs: 250
  momentum: 0.95
  prior_precision: 60.0
  lr: { sgd: 4.0, sgd_momentum: 0.2, sgld: 8.0, sghmc: 0.4, psgld: 4.0 }
