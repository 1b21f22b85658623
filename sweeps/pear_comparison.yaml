description: The pear model beside the detectors that its paper compares it with.
common: {recipe: pear}
arms:
  YOLOv8n: {}
  Faster R-CNN: {model: faster_rcnn}
  SSD: {model: ssd}
  YOLOv3: {model: yolov3}
  YOLOv4: {model: yolov4}
  YOLOv5n: {model: yolov5}
  YOLOv7: {model: yolov7}
  pear: {model: pear}
