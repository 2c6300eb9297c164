"""A pretrained encoder under readers of characters and of words: edits, vocabulary, inputs, data, network, parser."""
