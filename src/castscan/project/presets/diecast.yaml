# Faster R-CNN and YOLOv5 on aluminum die castings, as published. It needs a GPU.
# "Ours" marks a value that the study doesn't give.

denoise:
  filter: none
augment:
  copies: 0
split:  # 80 / 9 / 11 for the source, 65 / 15 / 20 for the target
  val: 0.09
  test: 0.11
  target_val: 0.15
  target_test: 0.2
plan:
  whole_photos: true
  window: null
  scale: 1
  stride: 8
  channels: 3

frcnn:
  enabled: true
  backbone: R-50
  heads: published
  start: https://dl.fbaipublicfiles.com/detectron2/COCO-Detection/faster_rcnn_R_50_FPN_3x/137849458/model_final_280758.pkl
  optimiser: sgd
  rate: 0.001
  decay: 0.0001
  momentum: 0.9
  schedule: step
  drop: 0.05
  epochs: 20
  batch: 2  # ours
  backbone_rate: 1
  average: false
  phases:  # alternating training; `phases: [{}]` trains jointly. The `share` values are ours.
    - {share: 3, parts: [backbone, neck, proposals]}
    - {share: 4, parts: [backbone, neck, box_head]}
    - {share: 1, parts: [proposals]}
    - {share: 2, parts: [box_head]}
yolov5:
  enabled: true
  backbone: yolov5s  # the size is ours
  start: https://github.com/ultralytics/assets/releases/download/v8.4.0/yolov5su.pt
  optimiser: sgd
  rate: 0.01
  decay: 0.0005
  momentum: 0.937
  epochs: 150
  width: 0.5  # these two size the neck and head as YOLOv5s's, if a timm backbone is used instead
  bins: 16
  batch: 4  # ours
  warmup: 100  # ours
  backbone_rate: 1
yolov3pan:
  enabled: false
pinpoint:
  enabled: false

transfer:
  detectors: [frcnn, yolov5]
  length: 1
  scale: 0.5  # the target's 18-megapixel images are halved
release:
  detector: frcnn
bench:
  batches: [1, 5, 10, 25]
