seed: 0
data_dir: data
init_from: null
figure: null
data: {_target_: sgmcmc.Line, batch_size: 30, size: 30, data_seed: 0}
model:
  prior: {_target_: sgmcmc.GaussianGamma, shape: 1.0, rate: 1.0, precision: 1.0, every: null}
  _target_: sgmcmc.linear_model
  likelihood: null
sampler:
  schedule: {_target_: sgmcmc.Constant, warm_start: 0}
  _target_: sgmcmc.Sampler
  temperature: 1.0
  until_ess: null
  chains: 2
  samples: 10
  burn_in: null
  same_start: null
  mass: null
  control_variates: null
  compile: null
  parameters: null
  num_data: null
  generalised: false
  checkpoint_seconds: 60
  verbose: false
  kernel: {_target_: sgmcmc.SGHMC, lr: 0.005, momentum: 0.9, noise_estimate: 0.0,
    resample_every: null, epsilon: null, friction: null, b_hat: null}
trainer: {max_epochs: null, max_steps: 200, accelerator: auto, devices: 1, num_nodes: 1,
  strategy: auto, precision: 32-true, accumulate_grad_batches: 1, check_val_every_n_epoch: 1000,
  log_every_n_steps: 50}
schema:
  features: [x]
  means: [0.0]
  scales: [1.0]
  offset: 0.0
  unit: 1.0
  checksums: {train: 6be6b7e2, val: 96cedc9e, test: 9376fd4e}
names: {model: linear_regression, data: line, sampler: sghmc, variant: null}
