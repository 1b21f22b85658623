description: ODConv and MPDIoU, alone and together, at each scale.
common: {recipe: citrus}
baseline_for_each: model.scale
grid:
  model.scale: [n, s, m, l, x]
  ODConv: {model/conv: odconv}
  MPDIoU: {loss: mpdiou}
