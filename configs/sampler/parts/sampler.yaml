# @package sampler
# What every sampler shares. A null is left to the Sampler.
_target_: sgmcmc.Sampler
temperature: 1.0
until_ess: null  # stop at so many effective draws and a pass
chains: ${tuned.chains}
samples: null  # kept for each chain
burn_in: null  # a fraction of the run
same_start: null
mass: null  # tensor, diagonal, kronecker or dense
control_variates: null
compile: null
parameters: null  # name patterns, such as ["head.*"]
num_data: null
generalised: false  # sample a loss with class weights, smoothing or a penalty as it is
checkpoint_seconds: 60
verbose: true
