# @package _global_
# Chen et al.'s Table 1: matrix factorisation on five folds of MovieLens 1M. Smaller: budget=200000.
defaults:
  - override /model: pmf

figure: table1
budget: 2000000  # the samplers' steps
model: { prior: { every: 2000 }, noise: { every: 2000 } }
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.fold: range(5)
      variant: table1/SGD,table1/SGD-momentum,table1/SGLD,table1/SGHMC
