description: The first round of the search for experiment=orchard, one change at a time from an initial config.
lead: val
seeds: 1
common:
  experiment: orchard
  model/backbone: pretrained_mobilenet
  model/neck: pan_slim
  model/head: decoupled_slim
  model.mirror: false
  recipe.image_size: 320
  recipe.epochs: 6
  recipe.lr: 0.002
  recipe.weight_decay: 0.0005
  recipe.average_decay: 0.99
  recipe.average_ramp_steps: 100
  recipe.augment.mosaic_off_epochs: 2
  recipe.augment.zoom: 0.3
  recipe.augment.sharpen: 0
baseline: first guess
arms:
  first guess: {}
  full width: {model/neck: pan, model/head: decoupled}
  strides 8 to 32: {model.levels: [3, 4, 5], model/neck: pan, model/head: decoupled}
  ResNet-18: {model.backbone.name: resnet18.a1_in1k}
  no mosaic: {recipe.augment.mosaic: 0}
  zoom 0.1: {recipe.augment.zoom: 0.1}
  weak colour: {recipe.augment.saturation: 0.3, recipe.augment.value: 0.2}
  rate 0.004: {recipe.lr: 0.004}
