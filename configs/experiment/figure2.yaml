# @package _global_
# Chen et al.'s Figure 2: Hamiltonian dynamics on U = θ²/2, with gradient noise and with friction.
defaults:
  - override /model: gaussian
  - override /sampler: sghmc

figure: figure2
model: { start: [1.0], spread: 0.0, gradient_noise: 0.25 }
tuned: { steps: 15000, chains: 1 }
sampler:
  burn_in: 0.0
  samples: ${tuned.steps}
  verbose: false
  kernel: { epsilon: 0.1, friction: 0.0 }
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: figure2/noisy,figure2/noisy-resampled,figure2/noisy-friction,figure2/exact
