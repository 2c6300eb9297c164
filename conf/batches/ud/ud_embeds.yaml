_target_: koja.recipes.ud.embeds.data.EmbedsTreebank
backbone: ${model.backbone}
max_length: 2048  # positions, or the backbone's own limit if that is lower; longer sentences are not trained on
spare_rows: true  # false leaves out the rows that hold no arc, which is not the published method
max_validation_sentences: 64
batch_size: 4
micro_batch_size: 2
mixing: 4
