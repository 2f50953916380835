# One chain over several devices.
defaults:
  - default

strategy: ddp
devices: 2
