description: The detectors among which the citrus paper chose its base.
common: {recipe: citrus}
arms:
  YOLOv8n: {}
  YOLOv8s: {model.scale: s}
  YOLOv8m: {model.scale: m}
  YOLOv8l: {model.scale: l}
  YOLOv8x: {model.scale: x}
  Faster R-CNN: {model: faster_rcnn}
  SSD: {model: ssd}
  YOLOv7: {model: yolov7}
