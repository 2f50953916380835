# @package _global_
# A sweep's runs side by side on this machine. Needs the joblib extra.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: 2
