"""How PyTorch allocates, launches, communicates and registers ops for the shared code."""
