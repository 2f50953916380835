seed: 0
data_dir: data
init_from: null
figure: null
data:
  _target_: sgmcmc.data.table.Table
  path: houses.csv
  target: price
  batch_size: 128
  holdout: 0.2
  task: regression
  categorical: []
  ignore: []
model:
  prior: {_target_: sgmcmc.Flat}
  _target_: sgmcmc.models.tabular.linear_model
sampler:
  schedule: {_target_: sgmcmc.Constant, warm_start: 0}
  _target_: sgmcmc.Sampler
  temperature: 1.0
  chains: 2
  samples: 8
  burn_in: null
  same_start: null
  mass: null
  control_variates: null
  compile: null
  parameters: null
  num_data: null
  checkpoint_seconds: 60
  verbose: true
  kernel: {_target_: sgmcmc.SGHMC, lr: 0.005, momentum: 0.9, noise_estimate: 0.0,
    resample_every: null, epsilon: null, friction: null, b_hat: null}
trainer: {max_epochs: null, max_steps: 100, accelerator: auto, devices: 1, num_nodes: 1,
  strategy: auto, precision: 32-true, accumulate_grad_batches: 1, check_val_every_n_epoch: 1,
  log_every_n_steps: 50}
names: {model: linear_regression, data: csv, sampler: sghmc, variant: null}
schema:
  target: price
  columns:
    area: null
    zone: [Süd-Ost, north, south]
  features: [area, zone=north, zone=south]
  means: [131.53125, 0.34375, 0.3125]
  scales: [44.82813316922198, 0.47495887979908324, 0.46351240544347894]
  rows: 32
  offset: 434.6875
  unit: 137.73308369360646
  collinear: []
