"""Cases for the ops that view, join and rearrange tensors."""
