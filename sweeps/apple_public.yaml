description: The apple model against YOLOv8n. The paper ran this on a public set, with dataset.split=[0.8,0.1,0.1].
common: {recipe: apple}
arms:
  YOLOv8n: {}
  apple: {model: apple}
