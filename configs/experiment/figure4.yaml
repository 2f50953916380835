# @package _global_
# Chen et al.'s Figure 4: test error by epoch on MNIST. Smaller: trainer.max_epochs=100.
defaults:
  - override /model: mnist_bnn
  - override /model.prior: gaussian_gamma

figure: figure4
tuned: { epochs: 800 }
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: figure4/SGD,figure4/SGD-momentum,figure4/SGLD,figure4/SGHMC
