# Orchard: YOLOv8's neck and head on a pretrained backbone, at strides 4, 8 and 16 for small fruit.
defaults:
  - override backbone: pretrained_efficientnet

levels: [2, 3, 4]
