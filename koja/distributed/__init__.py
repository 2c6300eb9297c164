"""The ranks of a run, and the messages and sums that pass between them."""
