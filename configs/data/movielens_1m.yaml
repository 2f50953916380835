# @package _global_
data_kind: { data: ratings }
data:
  _target_: sgmcmc.MovieLens
  release: 1m
  batch_size: 4000
  fold: 0  # 0 to 4
  holdout: 0.01
