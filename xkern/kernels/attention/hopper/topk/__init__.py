"""`attention/topk.py` for a bf16 latent: 512 channels that are keys and values, and 64 more or none."""
