# @package _global_
# The tutorial's linear regression: Metropolis, and SGLD with a large and a small step.
figure: tutorial_regression
tuned: { chains: 1 }
sampler: { burn_in: 0.0, samples: 5000, verbose: false }
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: tutorial_regression/Metropolis,tutorial_regression/SGLD-large-step,tutorial_regression/SGLD-small-step
