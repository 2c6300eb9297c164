"""Lightning's training and validation loops, rewritten so that they can start at any step on any number of ranks."""
