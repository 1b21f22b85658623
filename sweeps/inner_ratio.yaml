description: The ratio of Inner-SIoU in the apple model. At 1.0 it is plain SIoU.
common: {experiment: apple}
lead: val
baseline: loss.ratio=1.0
grid:
  loss.ratio: [0.6, 0.8, 1.0, 1.2, 1.4]
