"""`nn.Graph`: OneFlow's static graph, whose `build` runs only while it is traced."""
