# @package _global_
defaults:
  - override /model: ud_biaffine

recipe: ud
data:
  _target_: koja.recipes.ud.data.Treebank
  path: null        # a treebank's folder, or one CoNLL-U file
  train_path: null  # a file or folder for one split; it wins over what data.path has
  dev_path: null
  test_path: null   # read only by `koja evaluate`
  treebank: null    # without data.path, a treebank to download, such as UD_Korean-GSD
  release: r2.18
  repository: https://github.com/UniversalDependencies
  encoding: null    # of files that are not Unicode

  max_unusable_share: 0.1  # stop if more of a split is broken
  held_out_share: 0.05     # of the training sentences, if there is no dev split
  max_validation_sentences: 500
  batch_size: 16
  micro_batch_size: 16     # fastest on one device; lower it to use several
  mixing: 32               # how far from its place in order of length a sentence may be batched
  num_workers: 0
