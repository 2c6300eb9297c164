_target_: koja.recipes.ud.embeds.data.EmbedsTreebank
backbone: ${model.backbone}
max_length: 2048  # positions; longer sentences are not trained on
spread_rows: true  # over several sequences, if one is too long for the backbone; false leaves such a sentence out
spare_rows: true  # false leaves out the rows that hold no arc, which is not the published method
max_validation_sentences: 64
batch_size: 4
micro_batch_size: 2
mixing: 4
