"""For people who port: tables that map PyTorch's API to a target's, and PaddleAPITest's lists."""
