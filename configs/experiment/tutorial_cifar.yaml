# @package _global_
# The tutorial's four CIFAR-10 runs, and their ensembles. Smaller: trainer.max_epochs=16.
defaults:
  - override /model: cifar_cnn

figure: tutorial_cifar
data: { batch_size: 32 }
tuned: { epochs: 100, prior_std: 0.1 }
sampler:
  kernel: { lr: 0.1 }
  schedule: { shape: linear, floor: 0.01, cycles: 4, exploration: 0.0 }
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: tutorial_cifar/SGD,tutorial_cifar/SGLD,tutorial_cifar/cSGMCMC,tutorial_cifar/cSGMCMC-temp
