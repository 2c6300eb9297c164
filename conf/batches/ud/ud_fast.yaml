_target_: koja.recipes.ud.fast.data.FastTreebank
backbone: ${model.backbone}
pieces: 60000         # how many of the backbone's embeddings are kept,
piece_width: 192      # and how many principal components of each
grafted_phrases: 0.5  # the chance that a sentence gets a phrase of another, and then one more
grafted_words: 0.15   # the chance that a word gives way to one of its kind
max_length: 1000      # characters; longer sentences are not trained on
