"""Many transitions for one call from Python: compiled on a CPU, and replayed as a CUDA graph on a GPU."""
