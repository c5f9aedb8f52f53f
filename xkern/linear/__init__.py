"""Linear attention and its short convolution on one piece of a sequence."""
