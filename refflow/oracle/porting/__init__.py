"""Helps with porting: maps PyTorch's API to a target's, and runs PaddleAPITest lists."""
