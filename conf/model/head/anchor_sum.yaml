# YOLOv3's head with its original loss, which has its own box term.
_target_: pomona.models.heads.anchor.AnchorHead
anchors: fit  # to the training boxes; or published, or nine [width, height] pairs in input pixels
nms_iou: 0.6
tower:
  _target_: pomona.models.layers.darknet.LeakyUnit
  _partial_: true
  kernel: 3
criterion:
  _target_: pomona.losses.anchored.forms.SumForm
  assigner:
    _target_: pomona.losses.anchored.best_shape.BestShape
    extra_iou: 1.0  # a box also takes every anchor whose shape IoU is above this
    ignore_iou: 0.5  # other slots that overlap a box by more are not taught to be background
