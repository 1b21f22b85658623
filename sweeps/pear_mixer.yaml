description: D-Mixer and DmixerP at the end of YOLOv8n's backbone.
common: {recipe: pear}
arms:
  baseline: {}
  D-Mixer: {model/attention: dmixer}
  DmixerP: {model/attention: dmixerp}
