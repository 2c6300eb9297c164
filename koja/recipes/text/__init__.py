"""Text and activations: a sparse autoencoder on one layer of a frozen language model.

Data: sources, sample, windows, language_model, small_model, activations, schedule, data.
Model: autoencoder, feature_index, controller, network. Training: module, measures.
"""
