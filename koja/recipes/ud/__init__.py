"""Universal Dependencies: from a treebank to a parser of raw text.

Shared: sentences, conllu, sources, download, data, trees, parser, scores, module. The two models: biaffine/, embeds/.
"""
