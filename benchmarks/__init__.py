"""Speed against peers in the same run. Needs one NVIDIA GPU, PyTorch and JAX."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
