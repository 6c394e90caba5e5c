# The usual settings. docs/parameters.md lists them all.

castscan: 0.1.0  # the version that made the results
seed: 0                     # seeds training; the split has its own

datasets:
  source: data/raw/source  # your labelled photos; add `target` for a second kind of part

demo:                       # the synthetic castings, drawn only when `datasets` names them
  source_photos: 300
  target_photos: 80

data:
  unlabelled: stop          # photos with no label: stop, healthy or skip
  rename: {}                # old class name: new class name
  ignore: []                # classes that are not defects

denoise:
  filter: none              # none, median, gaussian, mean, bilateral, dct, or best

augment:
  copies: 30                # variants of each training photo; 0 for none

split:                      # shares of the groups, unless the dataset brings its own split
  val: 0.2
  test: 0.2
  seed: 0

plan:                       # derived from your boxes where null
  scale: null
  batch: 16
  window: 64

train:
  precision: auto           # auto, fp32, bf16 or fp16
  devices: 1
  nodes: 1

pinpoint:
  enabled: true
  steps: 250
  rate: 0.004
  backbone: test_efficientnet
  backbone_rate: 1
  width: 32
  start: random             # a model folder or checkpoint; null for the ImageNet backbone
yolov3pan:
  enabled: false
  steps: 1200
  rate: 0.005
  start: null
frcnn:
  enabled: false
  steps: 1200
  rate: 0.003
  start: null
yolov5:
  enabled: false
  steps: 900
  rate: 0.005
  start: null

transfer:
  detectors: [pinpoint]
  length: 0.3               # of each detector's own training

evaluate:                   # the foundry's specification
  score: 0.3
  min_recall: 0.95
  min_precision: 0.95
  max_seconds: 1

verdict:
  max_escape_rate: 0.05     # the share of defective parts that may pass

measure:
  mm_per_pixel: null

release:
  runtimes: [onnx]
  detector: pinpoint        # or another detector, or best

bench:
  batches: [1]
