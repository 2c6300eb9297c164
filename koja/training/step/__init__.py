"""One training step: micro-batches, forward, backward, the sum over ranks, and the optimiser."""
