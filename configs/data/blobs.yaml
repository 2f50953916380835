# @package _global_
data_kind: { data: a table }
data:
  _target_: sgmcmc.Blobs
  batch_size: 50
  size: 200
  data_seed: 0
