description: The second round of the search for experiment=orchard, at full width and with longer runs.
lead: val
seeds: 1
common:
  experiment: orchard
  model/backbone: pretrained_mobilenet
  model.mirror: false
  recipe.image_size: 320
  recipe.epochs: 10
  recipe.lr: 0.003
  recipe.augment.mosaic_off_epochs: 3
baseline: MobileNetV3
arms:
  MobileNetV3: {recipe.epochs: 16, recipe.lr: 0.002, recipe.augment.mosaic_off_epochs: 0}
  turned: {recipe.epochs: 16, recipe.lr: 0.002, recipe.augment.zoom: 0.3, recipe.augment.extra.D4.p: 1}
  more points:
    recipe.lr: 0.002
    model.head.criterion.assigner.top_k: 24
    model.head.criterion.assigner.overlap_power: 2
  ResNet-18:
    model.backbone.name: resnet18.a1_in1k
    recipe.epochs: 12
    recipe.lr: 0.002
    recipe.augment.mosaic_off_epochs: 4
  B0: {model.backbone.name: efficientnet_b0.ra_in1k}
  B0 noisy student: {model.backbone.name: tf_efficientnet_b0.ns_jft_in1k, +model.backbone.pad_type: ""}
  B3: {model.backbone.name: efficientnet_b3.ra2_in1k}
  B0 fewer points:
    model.backbone.name: efficientnet_b0.ra_in1k
    model.head.criterion.class_gain: 1
    model.head.criterion.assigner.top_k: 7
  B0 longer:
    model/backbone: pretrained_efficientnet
    recipe.epochs: 18
    recipe.lr: 0.004
    recipe.augment.mosaic_off_epochs: 6
