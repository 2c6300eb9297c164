_target_: koja.recipes.ud.biaffine.data.BiaffineTreebank
backbone: ${model.backbone}
encoder_layers: ${model.encoder.layers}
mixed_layers: ${model.encoder.mixed_layers}
fine_tune: ${model.encoder.fine_tune}
max_length: 1000  # characters; longer sentences are not trained on
