"""How JAX launches, communicates and transforms for the shared code."""
