"""Reads a compiled program."""

import collections
import re


def collectives(compiled):
    """How many of each kind."""
    kinds = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return collections.Counter(re.findall(kinds, compiled.as_text()))
