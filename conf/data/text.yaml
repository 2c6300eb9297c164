# @package _global_
defaults:
  - override /model: sae

recipe: text
data:
  _target_: koja.recipes.text.data.Text
  path: null        # a .txt, CSV, TSV, JSON, JSON Lines, Parquet, Arrow or .xlsx file, or a folder of them
  train_path: null  # the same for one split; it wins over what data.path has
  dev_path: null
  test_path: null   # read only by `koja evaluate`
  hub: {dataset: null, name: null, split: train, revision: null}  # without data.path: from the Hugging Face Hub
  encoding: null    # of files that are not Unicode
  text_column: text # of texts or chats; null reads every .txt as plain text, even one that looks like a table
  field: null       # the key of the list within a JSON object, if it has several
  unit: passage     # one text of a .txt file: a passage of a few thousand characters, a line, or the file
  filters: {}       # keep the rows with these values: +data.filters.language=ko
  limit: null       # keep this many texts of each split: the first,
  stratify_by: null # or a sample in the proportions of this column
  max_unusable_share: 0.1  # stop if more of a split cannot be read
  held_out_share: 0.05     # of the tokens, if there is no dev split
  max_validation_tokens: 30000

  backbone: distilbert/distilgpt2  # a causal language model: NAME or NAME@REVISION on the Hub, or a folder
  layer: null   # a block's number or a module's name; by default the block that ends the first half
  context: 128  # positions that it reads at once, the start token included

  cache_device: null    # cuda or mps computes the activations there; by default the CPU does
  always_cache: false   # activations for one pass or less are not stored,
  max_cache_gb: 20      # nor any that would take more than this,
  block_tokens: 250000  # but recomputed, and shuffled within blocks of this many tokens

  batch_size: 1024
  micro_batch_size: 1024  # fastest on one device; lower it to use several
  num_workers: 0
