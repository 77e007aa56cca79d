"""The ops that neural networks are made of: `refflow.nn.functional`."""
