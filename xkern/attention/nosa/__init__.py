"""NOSA's selection: for each query, the best blocks of keys by pooled attention, and then by a pooled bias."""
