# @package _global_
# The budget is the sum of data.images_per_stage, unless max_ticks is given.
defaults:
  - /gan_loss: non_saturating  # or wgan_gp

threads: 1  # its operations are too small to share; raise it for wide networks or large pictures
validation:
  every_ticks: 20000  # so that the first stage has a grid too

model:
  _target_: koja.recipes.images.module.ProGan
  lr: 0.012
  beta1: 0.0
  beta2: 0.99
  average_decay: 0.997  # of the generator's moving average, each step
  augment: []          # any of colour, translation and cutout, for small folders
  critic_width: 0.5    # its channels, as a share of the generator's
  reconstruction:  # the generator also redraws the real pictures from their codes
    _target_: koja.recipes.images.reconstruction.Reconstruction
    pixel_weight: 10
    feature_weight: 2     # on the guide's features
    roughness_weight: 10  # against faint noise
    noise: 0.2            # on the codes
    new_share: 0.25       # of the fakes, which are drawn anew instead
  guide:  # a second critic, on pretrained features; null for none
    _target_: koja.recipes.images.guide.Guide
    backbone: timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf
    weight: 0.2
    every: 2  # steps
    lr: 0.002
    resolution: 64
    width: 64
  network:
    _target_: koja.recipes.images.generator.Generator
    latent_size: 64
    channel_base: 1024  # a layer has this many channels divided by its resolution,
    max_channels: 64    # and at most this many
    components: 512     # of the mixture that codes come from; one for 16 pictures at most
    clip: true          # so that it can draw a pure white
    conditional: false  # learn the class subfolders, for `koja sample --class`
