"""Attention to the keys that each query lists, and the indexer that makes such lists."""
