"""From a command line to a checked config, and to a plan of what to run. Importing these does not import torch."""
