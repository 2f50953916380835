# @package _global_
data_kind: { data: a table }
data:
  _target_: sgmcmc.data.generated.Blobs
  batch_size: 50
  size: 200
  data_seed: 0
