# @package _global_
defaults:
  - sghmc
  - override /sampler.schedule: cyclical

sampler:
  kernel:
    lr: ${unless:${.epsilon},${tuned.lr.csghmc}}
