# @package _global_
data_kind: { data: a table }
data:
  _target_: sgmcmc.Table
  path: ???
  target: ???
  batch_size: null  # 128; for a linear model under sampler=auto, all the rows where that is cheap
  holdout: 0.2  # half validates, half tests; 0 uses every row
  task: ${tuned.task}  # regression, classification or auto
  categorical: []  # columns to read as text, exactly as written
  ignore: []
  keep: []  # columns to use though they look like identifiers or add nothing
  missing: ${tuned.missing}  # a row that lacks a number: drop, fill or refuse
  collinear: null  # constant and collinear features: drop or keep; null drops them under a flat prior
  decimal: null  # point or comma, where 1.651 could be either
  day_first: null  # true or false, where 01/02/2024 could be either
  test_rows: []  # the test set, counted from 0; holdout is then all for validation
