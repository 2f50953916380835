# @package _global_
defaults:
  - parts/sampler

sampler:
  kernel:
    _target_: sgmcmc.HMC
    lr: null  # or epsilon; with neither, the step is adapted in burn-in
    epsilon: null
    leapfrog_steps: 10
    correction: true
