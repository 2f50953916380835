"""Reading a training loss: which likelihood terms it holds, and the weight of each.

`trial` calls training_step on a copy of the module, while `origins` follows the batch's elements through it. `graph`
takes the resulting loss apart, and `analysis` says what the parts are. From that `Structure`, `reading` finds N, and at
every step the `factors` with which each term counts once. `startup` is the way in.
"""
