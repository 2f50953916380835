# @package _global_
data_kind: { data: a table }
data:
  _target_: sgmcmc.Table
  path: ???
  target: ???
  batch_size: 128
  holdout: 0.2  # half validates, half tests; 0 uses every row
  task: ${tuned.task}  # regression, classification or auto
  categorical: []  # columns to read as text
  ignore: []
