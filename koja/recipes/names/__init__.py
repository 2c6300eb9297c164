"""Korean and Japanese names: a counterpart from the same generation, by latent diffusion.

Data: spelling, sources, cleaning, preparation, records, schedule, data.
Networks: mlp, transformer, autoencoders, diffusion, translator.
Training: stage1, stage2, losses, measures.
"""
