# The default under a name of its own, as for resume=RUN trainer=cpu.
defaults:
  - default
