"""Cases for `refflow/ops/vision/`."""
