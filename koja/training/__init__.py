"""From a command line to a finished run: config, ranks, fit, checkpoints and signals."""
