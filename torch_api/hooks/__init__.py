"""What connects xkern to whole models and their training."""
