"""Universal Dependencies: from a treebank to a parser of raw text.

The three models are in biaffine/, fast/ and embeds/, and share all other files.
"""
