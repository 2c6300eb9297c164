"""ud_fast: the biaffine parser, smaller, with a table of pretrained vectors in place of its encoder."""
