# YOLOv3-PAN on turbocharger sand castings, as published. It needs a GPU.
# "Ours" marks a value that the study doesn't give.

denoise:
  filter: bilateral
augment:
  copies: 8  # 304 images became 2,672
  blur: 0
  noise: 0
split:  # 2,192 / 240 / 240
  val: 0.09
  test: 0.09
plan:
  whole_photos: true
  window: 416
  stride: 8
  channels: 3

yolov3pan:
  enabled: true
  backbone: darknet53.c2ns_in1k
  start: null
  width: 1
  convolutions: 5
  bottom_up: true
  downsampling: separable
  matching: best
  box_loss: ciou
  box_weight: 2  # ours
  empty_weight: 0.5  # ours
  smoothing: 0.01  # ours
  optimiser: adam  # ours
  decay: 0
  backbone_rate: 1
  warmup: 0
  average: false
  epochs: 100  # ours: the maximum, if the val loss keeps decreasing
  drop: 0.1
  drop_patience: 3
  stop_patience: 15
  phases:
    - {epochs: 5, parts: [neck, head], batch: 24, rate: 0.001, schedule: constant}
    - {batch: 4, rate: 0.0001, schedule: plateau}  # the learning rate is ours
frcnn:
  enabled: false
yolov5:
  enabled: false
pinpoint:
  enabled: false

transfer:
  detectors: []
evaluate:
  score: 0.3
  min_recall: 0.95
  min_precision: 0.95
  max_seconds: 1
measure:
  routines: {binder: enclosing_circle, hole: hough_circle, blow: contour, inclusion: contour}
release:
  detector: yolov3pan
