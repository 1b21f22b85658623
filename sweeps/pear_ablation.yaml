description: Each of the pear paper's four changes alone, and all together.
common: {recipe: pear}
arms:
  baseline: {}
  P2-P4: {model.levels: [2, 3, 4]}
  DmixerP: {model/attention: dmixerp}
  KWC2f: {model/block: kwc2f}
  DyHead: {model/head: dyhead}
  all: {model: pear}
