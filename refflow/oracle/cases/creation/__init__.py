"""Cases for the ops that create, copy and cast tensors."""
