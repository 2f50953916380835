# @package _global_
# MC dropout. It adds dropout to the network, which makes it a different model.
defaults:
  - parts/sampler
  - override /sampler.schedule: cyclical

sampler:
  temperature: 0.0
  chains: 1
  schedule: { cycles: 1, exploration: 0.0 }
  kernel:
    _target_: sgmcmc.MCDropout
    lr: ${tuned.lr.csghmc}
    momentum: ${tuned.momentum}
tuned: { dropout: 0.2 }
