"""Attention on one rank: its arguments, the backends that compute a block of it, and the choice among them."""
