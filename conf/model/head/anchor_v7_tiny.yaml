_target_: pomona.models.heads.anchor.AnchorHead
anchors: fit  # to the training boxes; or published, or nine [width, height] pairs in input pixels
nms_iou: 0.6
reach: [2, 2, 2]  # how far a centre can move, in cells
exponential: false  # a side is at most four times its anchor's
implicit: true
tower:
  _target_: pomona.models.layers.darknet.LeakyUnit
  _partial_: true
  kernel: 3
criterion:
  _target_: pomona.losses.anchored.forms.MeanForm
  box_gain: 0.05
  objectness_gain: 1.0
  class_gain: 0.5
  assigner:
    _target_: pomona.losses.anchored.simota.SimOTA
    top_k: 10
    overlap_weight: 3.0
