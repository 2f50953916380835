# @package _global_
# Chen et al.'s Figure 1: five samplers on a double well. 1,000 chains × 80 draws stand in for one of 80,000.
defaults:
  - override /model: double_well

figure: figure1
model: { gradient_noise: 4.0 }
tuned: { steps: 100, chains: 1000 }
sampler: { samples: 80, verbose: false }
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: figure1/HMC,figure1/HMC-uncorrected,figure1/naive-SGHMC,figure1/naive-SGHMC-uncorrected,figure1/SGHMC
