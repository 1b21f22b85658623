description: The apple model beside the detectors that its paper compares it with.
common: {recipe: apple}
arms:
  YOLOv8n: {}
  Faster R-CNN: {model: faster_rcnn}
  YOLOv5n: {model: yolov5}
  YOLOv7-tiny: {model: yolov7_tiny}
  apple: {model: apple}
