"""Turns arrays into the messages of an all-to-all and back, in one pass each way."""
