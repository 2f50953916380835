# @package _global_
data_kind: { data: a table }
data:
  _target_: sgmcmc.data.generated.Line
  batch_size: 30
  size: 30
  data_seed: 0
