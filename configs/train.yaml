defaults:
  - _self_
  - data: null
  - model.prior: null
  - model: linear_regression
  - sampler.schedule: constant
  - sampler: auto
  - trainer: default
  - launcher: null
  - experiment: null
  - variant: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
data_dir: ${oc.env:SGMCMC_DATA,data}
init_from: null  # a checkpoint, a state dict or a run folder
lr_factor: 1  # on sampler.kernel.lr: sweeps samplers that each have their own
figure: null  # drawn when an experiment's sweep ends

# What suits the model, read by the other groups. Each model's file sets its own.
tuned:
  epochs: 20
  steps: null  # in place of epochs
  small: false  # under sampler=auto, a run with no length then goes on until 2,000 effective draws
  chains: 1
  momentum: 0.9
  prior_std: 1.0
  prior_precision: 1.0
  task: auto
  missing: drop
  dropout: 0.0
  lr:
    sgd: 0.01
    sgd_momentum: 0.001
    sgld: ${.sgd}
    sghmc: ${.sgd_momentum}
    csgld: ${.sgld}
    csghmc: ${.sghmc}
    psgld: ${.sgld}

data_kind: { model: null, data: null }  # a model and data that do not fit are refused
swept: ""

hydra:
  run:
    dir: logs/${now:%Y-%m-%d_%H-%M-%S_%f}/${run_name:false}
  sweep:
    dir: logs/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${run_name:true}
  output_subdir: null  # the run stores its own config, and never over another run's
  callbacks:
    sweeps:
      _target_: sgmcmc.cli.sweeps.Recorder
  help:
    template: |
      Sample a Bayesian model by stochastic-gradient MCMC.

        python train.py sampler=csgld model=cifar_cnn
        python train.py -m model=mnist_bnn sampler=sgd,sgld,csgld seed=0,1
        python train.py experiment=NAME
        python train.py resume=RUN

      Choose with group=option:

      $APP_CONFIG_GROUPS
      Set with key=value: seed, data_dir, init_from, data.batch_size, trainer.max_epochs, trainer.max_steps,
      sampler.temperature, sampler.chains, sampler.samples, sampler.burn_in, sampler.kernel.lr,
      sampler.kernel.momentum, sampler.schedule.cycles, sampler.schedule.exploration, lr_factor, hydra.run.dir.
      `--cfg job --resolve` shows every setting of a command.
