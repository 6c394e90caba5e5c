# The most common parameters. docs/parameters.md lists them all.

seed: 0                     # the random seed for training; the split has its own

datasets:
  source: data/demo/source  # your labeled images
  target: data/demo/target  # a second part type, for transfer learning; delete the line if there is none

demo:                       # the synthetic images, generated only when `datasets` names them
  source_photos: 300
  target_photos: 80

data:
  unlabelled: stop          # images with no label: stop, healthy or skip
  rename: {}                # old class name: new class name
  ignore: []                # classes that are not defects

denoise:
  filter: none              # none, median, gaussian, mean, bilateral, dct, or best

augment:
  copies: 30                # augmented versions of each training image; 0 for none

split:                      # fractions of the image groups, unless the dataset has its own split
  val: 0.2
  test: 0.2
  seed: 0

plan:                       # null values are derived from your labeled boxes
  scale: null
  window: null

train:
  precision: auto           # auto, fp32, bf16 or fp16
  devices: 1
  nodes: 1

pinpoint:
  enabled: true
  steps: 600
  rate: 0.004
  start: null               # initial weights: a model directory or checkpoint; null for the ImageNet backbone
yolov3pan:
  enabled: true
  steps: 500
  rate: 0.005
  start: null
frcnn:
  enabled: true
  steps: 500
  rate: 0.003
  start: null
yolov5:
  enabled: true
  steps: 500
  rate: 0.005
  start: null

transfer:
  detectors: [pinpoint]
  length: 0.3               # as a fraction of each detector's own training length

evaluate:                   # the foundry's specification
  score: 0.3
  min_recall: 0.95
  min_precision: 0.95
  max_seconds: 1

verdict:
  max_escape_rate: 0.05     # the fraction of defective parts that may pass

measure:
  mm_per_pixel: null

release:
  detector: pinpoint        # or another detector, or best

bench:
  batches: [1, 5, 10, 25]
