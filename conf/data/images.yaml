# @package _global_
defaults:
  - override /model: progan

recipe: images
data:
  _target_: koja.recipes.images.data.Images
  path: null         # a folder of pictures or of class subfolders, or a zip or tar archive of one
  encoding: null     # of an archive's names and of label files, if they are not Unicode
  labels: null       # label files are found by themselves; name one to read only that, or say `folders` to read none
  label_column: null # in a table of labels, if it is not called label or class
  background: white  # what shows through transparency: a name, '#rrggbb' or [R,G,B]
  max_pixels: 128000000    # a larger picture is left out without being decoded
  max_unusable_share: 0.1  # stop if more of the pictures cannot be used
  flip: true               # mirror half of them
  validation_images: 512   # in each set of the sliced Wasserstein distance
  feature_model: facebook/dinov2-small  # for KID and its kin in `koja evaluate`; null leaves them out
  feature_images: 1000                  # in each of their sets
  feature_resolution: 224

  max_resolution: 32  # stages double from 8 px up to this
  fade_share: 0.15    # of a stage, over which its layers fade in
  # Each of these is a table by resolution, or one number for all.
  images_per_stage: {8: 8000, 16: 40000, 32: 120000, 64: 100000, 128: 100000, 256: 100000, 512: 100000, 1024: 100000}
  batch_size: 16
  micro_batch_size: null  # the whole batch, which is fastest on one device; lower it to use several
  num_workers: 0
