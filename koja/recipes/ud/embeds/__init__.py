"""Koichi Yasuoka's ud-embeds, in which one token classifier gives word boundaries, tags and arcs.

In reading order: tokens, layout, data, decoding, kernels, parser, module.
"""
