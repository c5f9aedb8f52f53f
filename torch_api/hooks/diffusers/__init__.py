"""Splits the tokens of a diffusers transformer. Importing its files needs diffusers."""
