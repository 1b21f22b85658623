description: In which stages of the backbone does DWR help?
common: {recipe: apple}
lead: val
arms:
  baseline: {}
  stage 1: {model/block: c2f_dwr, model.block.at: [stage1]}
  stage 2: {model/block: c2f_dwr, model.block.at: [stage2]}
  stage 3: {model/block: c2f_dwr, model.block.at: [stage3]}
  stage 4: {model/block: c2f_dwr, model.block.at: [stage4]}
  stages 3-4: {model/block: c2f_dwr, model.block.at: [stage3, stage4]}
  stages 2-4: {model/block: c2f_dwr, model.block.at: [stage2, stage3, stage4]}
  stages 1-4: {model/block: c2f_dwr, model.block.at: [stage1, stage2, stage3, stage4]}
