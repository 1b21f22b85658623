description: The green-apple paper's network against YOLOv3 and YOLOv4.
common: {recipe: green_apple}
baseline: YOLOv3
arms:
  YOLOv3: {model: yolov3, model/head: anchor_sum}
  YOLOv4: {model: yolov4}
  green apple: {model: green_apple}
