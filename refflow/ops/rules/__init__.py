"""The rules that ops share: for dims, result metadata, operands, strides and windows."""
