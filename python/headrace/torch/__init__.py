"""Drop-ins for parts of PyTorch."""
