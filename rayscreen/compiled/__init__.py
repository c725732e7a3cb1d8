"""How hot loops are compiled, and the compiled kernels that fitting and predicting share."""
