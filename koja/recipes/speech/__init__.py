"""Speech: from recordings and their transcripts to a recogniser, in batches of like length.

Data: audio, features, clips, manifests, tf_examples, sources, corpus, sample, data.
Models: augment, convolutional, wav2vec2, language_model, decoding, recogniser. Training: module, scores.
"""
