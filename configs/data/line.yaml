# @package _global_
data_kind: { data: a table }
data:
  _target_: sgmcmc.Line
  batch_size: 30
  size: 30
  data_seed: 0
