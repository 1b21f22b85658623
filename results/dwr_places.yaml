description: The four single insertion points of apple_dwr_placement.
lead: val
seeds: 3
arms:
  baseline: {}
  stage 1: {model/block: c2f_dwr, model.block.at: [stage1]}
  stage 2: {model/block: c2f_dwr, model.block.at: [stage2]}
  stage 3: {model/block: c2f_dwr, model.block.at: [stage3]}
  stage 4: {model/block: c2f_dwr, model.block.at: [stage4]}
