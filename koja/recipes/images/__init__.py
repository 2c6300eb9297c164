"""Progressive images: from a folder of pictures to new ones, by a GAN that grows (Karras and others, 2018).

Data: sources, decoding, store, sample, schedule, data. Model: layers, generator, critic, losses, augment, module.
Looking at it: distance, pictures, album, evaluation.
"""
