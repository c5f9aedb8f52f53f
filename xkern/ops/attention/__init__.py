"""Attention over one block of queries and one of keys, in each backend."""
