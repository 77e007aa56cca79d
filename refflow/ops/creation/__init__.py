"""New tensors, and copies to another dtype or device."""
