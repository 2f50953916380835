# @package _global_
# Chen et al.'s Figure 3: covariance error on a correlated Gaussian, from 10⁷ draws for each setting k.
# The last setting is the 50-step path. Smaller: chains=250.
defaults:
  - override /model: gaussian

figure: figure3
k: 0
row: 0${k}  # OmegaConf looks up only by text
chains: 2500
settings:
  - &fast { steps: 4400, samples: 4000, burn_in: 0.091, chains: "${chains}", spread: 1.5 }
  - *fast
  - *fast
  - { <<: *fast, steps: 5000, burn_in: 0.2 }
  - { <<: *fast, steps: 5600, burn_in: 0.2858 }
  - { steps: 50, samples: 50, burn_in: 0.0, chains: 1, spread: 0.0 }
model:
  log_prob: { correlation: 0.9 }
  start: [0.0, 0.0]
  spread: ${settings.${row}.spread}
  gradient_noise: 1.0
tuned:
  steps: ${settings.${row}.steps}
  chains: ${settings.${row}.chains}
sampler:
  samples: ${settings.${row}.samples}
  burn_in: ${settings.${row}.burn_in}
  verbose: false
  kernel: { noise_estimate: 1.0 }
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: figure3/SGLD,figure3/SGHMC
      k: range(6)
