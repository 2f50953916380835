model: linear_regression
sampler: sghmc
lr: 0.005
momentum: 0.9
temperature: 1.0
schedule: Constant
prior: GaussianGamma(shape=1.0, rate=1.0, precision=1.0, every=None)
batch_size: 30
steps: 200
chains: 2
samples: 10
seed: 0
