# The original method's losses. Times are shares of the budget, given here as epochs of its 300.
back_translation: null
reference:
  _target_: koja.recipes.names.losses.ReferenceLosses
  denoising: 1.0            # the real target, guided by its partner of the same age group
  round_trip: 0.1           # in latent space through both bridges, one direction a step
  round_trip_from: 0.01667  # epoch 5
  round_trip_full: 0.05     # epoch 15
  ko_tokens: 0.04           # cross-entropy of the round trip's tokens
  ja_tokens: 0.1
  tokens_from: 0.06667      # epoch 20
  ko_mmd: 0.08              # between translated and real latents
  ja_mmd: 0.09
  repeats: 0.01             # a token that repeats the one before it
  separators: 0.01          # a Japanese name without exactly one space
