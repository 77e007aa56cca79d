"""Old spellings that PyTorch still accepts."""
