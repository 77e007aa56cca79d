"""What a forward pass records for autograd. The backward pass is in `refflow.autograd`."""
