"""Reading a training loss: which likelihood terms it holds, and the weight of each."""
