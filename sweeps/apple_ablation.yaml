description: The apple paper's three changes, in every combination.
common: {recipe: apple}
grid:
  DWR/EMA: {model/block: c2f_dwr, model/attention: ema}
  RepGFPN: {model/neck: repgfpn}
  Inner-SIoU: {loss: inner_siou}
