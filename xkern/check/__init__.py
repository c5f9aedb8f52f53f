"""`xkern check`: runs every op from each installed framework and compares it with fp64."""
