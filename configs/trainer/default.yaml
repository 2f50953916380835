# Arguments of Lightning's Trainer; add others with +trainer.NAME=VALUE.
max_epochs: null  # with neither, the model's usual length
max_steps: null
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true
accumulate_grad_batches: 1
check_val_every_n_epoch: 1  # at 1, about twenty validations a run
log_every_n_steps: 50
