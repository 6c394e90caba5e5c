# The pipeline. Its settings are in params.yaml.
# A stage reruns when one of its `params` or `deps` changes: its data, its script, or the code that the script imports.

vars:
  # `dvc exp run --temp` copies the repository, and the copy's code must take precedence over the installed one.
  - python: PYTHONPATH=src python

stages:
  demo_data:
    desc: Draws the synthetic demo castings, if `datasets` names them.
    cmd: ${python} -m stages.demo_data
    params: [datasets, demo]
    outs: [data/demo]
    deps: [stages/demo_data.py, src/castscan/synthetic, src/castscan/images, src/castscan/structures,
      src/castscan/params/data.py, src/castscan/params/demo.py]

  ingest:
    foreach: ${datasets}
    do:
      desc: Checks and copies the images, and groups near-duplicates.
      cmd: ${python} -m stages.ingest ${key}
      params: [data]
      outs: ["data/prepared/${key}/ingest"]
      deps: ["${item}/", stages/ingest.py, src/castscan/dataset, src/castscan/images, src/castscan/structures,
        src/castscan/text.py, src/castscan/params/data.py]

  denoise:
    foreach: ${datasets}
    do:
      desc: Compares the noise filters, and selects one.
      cmd: ${python} -m stages.denoise ${key}
      params: [denoise]
      outs: ["data/prepared/${key}/denoise"]
      deps: ["data/prepared/${key}/ingest", stages/denoise.py, src/castscan/evaluation/filter_comparison.py,
        src/castscan/visualization, src/castscan/transforms, src/castscan/dataset, src/castscan/images,
        src/castscan/structures, src/castscan/params/denoise.py]

  annotate-convert:
    foreach: ${datasets}
    do:
      desc: Reads the labels, in any supported format, into one COCO file, and audits them.
      cmd: ${python} -m stages.annotate_convert ${key}
      params: [data]
      outs: ["data/prepared/${key}/labels"]
      deps: ["${item}/", "data/prepared/${key}/ingest", stages/annotate_convert.py, src/castscan/dataset,
        src/castscan/images, src/castscan/structures, src/castscan/text.py, src/castscan/params/data.py]

  augment:
    foreach: ${datasets}
    do:
      desc: Samples the augmentations of each image.
      cmd: ${python} -m stages.augment ${key}
      params: [seed, augment]
      outs: ["data/prepared/${key}/augment"]
      deps: ["data/prepared/${key}/ingest", "data/prepared/${key}/labels", stages/augment.py,
        src/castscan/visualization, src/castscan/transforms, src/castscan/dataset, src/castscan/model_card,
        src/castscan/images, src/castscan/structures, src/castscan/params]

  split:
    foreach: ${datasets}
    do:
      desc: Assigns whole groups to train, val and test, and records them in splits/ so that they stay there.
      cmd: ${python} -m stages.split ${key}
      params: [split]
      outs:
        - data/prepared/${key}/split
        - splits/${key}.csv: {cache: false, persist: true}
      deps: ["data/prepared/${key}/ingest", "data/prepared/${key}/labels", "data/prepared/${key}/augment",
        stages/split.py, src/castscan/dataset, src/castscan/transforms, src/castscan/images, src/castscan/structures,
        src/castscan/text.py, src/castscan/params/augment.py, src/castscan/params/split.py]

  # No training depends on it, so a new rule retrains nothing. It runs before them because it is listed before them.
  check_release:
    desc: Stops the run before any training if the release would fail after it.
    cmd: ${python} -m stages.check_release
    params: [datasets, transfer, release, verdict, measure, yolov3pan, frcnn, yolov5, pinpoint]
    outs: [results/check_release.json]
    deps: [data/prepared, stages/check_release.py, src/castscan/release, src/castscan/evaluation, src/castscan/models,
      src/castscan/inference, src/castscan/decision, src/castscan/dataset, src/castscan/transforms,
      src/castscan/model_card, src/castscan/images, src/castscan/structures, src/castscan/text.py, src/castscan/params]

  train_yolov3pan:
    cmd: ${python} -m stages.train yolov3pan
    params: [seed, plan, train, yolov3pan]
    outs: [models/yolov3pan, metrics/training/yolov3pan]
    deps: [data/prepared/source/ingest, data/prepared/source/labels, data/prepared/source/split,
      data/prepared/source/denoise/filter.json, stages/train.py,
      src/castscan/models/yolov3pan, src/castscan/params/yolov3pan.py,
      src/castscan/training, src/castscan/models/__init__.py, src/castscan/models/common, src/castscan/inference,
      src/castscan/transforms, src/castscan/model_card, src/castscan/images, src/castscan/structures,
      src/castscan/dataset/manifest.py, src/castscan/dataset/names.py, src/castscan/dataset/prepared.py,
      src/castscan/params/augment.py, src/castscan/params/data.py, src/castscan/params/denoise.py,
      src/castscan/params/measure.py, src/castscan/params/plan.py, src/castscan/params/recipe.py,
      src/castscan/params/train.py]

  train_frcnn:
    cmd: ${python} -m stages.train frcnn
    params: [seed, plan, train, frcnn]
    outs: [models/frcnn, metrics/training/frcnn]
    deps: [data/prepared/source/ingest, data/prepared/source/labels, data/prepared/source/split,
      data/prepared/source/denoise/filter.json, stages/train.py,
      src/castscan/models/frcnn, src/castscan/params/frcnn.py,
      src/castscan/training, src/castscan/models/__init__.py, src/castscan/models/common, src/castscan/inference,
      src/castscan/transforms, src/castscan/model_card, src/castscan/images, src/castscan/structures,
      src/castscan/dataset/manifest.py, src/castscan/dataset/names.py, src/castscan/dataset/prepared.py,
      src/castscan/params/augment.py, src/castscan/params/data.py, src/castscan/params/denoise.py,
      src/castscan/params/measure.py, src/castscan/params/plan.py, src/castscan/params/recipe.py,
      src/castscan/params/train.py]

  train_yolov5:
    cmd: ${python} -m stages.train yolov5
    params: [seed, plan, train, yolov5]
    outs: [models/yolov5, metrics/training/yolov5]
    deps: [data/prepared/source/ingest, data/prepared/source/labels, data/prepared/source/split,
      data/prepared/source/denoise/filter.json, stages/train.py,
      src/castscan/models/yolov5, src/castscan/params/yolov5.py,
      src/castscan/training, src/castscan/models/__init__.py, src/castscan/models/common, src/castscan/inference,
      src/castscan/transforms, src/castscan/model_card, src/castscan/images, src/castscan/structures,
      src/castscan/dataset/manifest.py, src/castscan/dataset/names.py, src/castscan/dataset/prepared.py,
      src/castscan/params/augment.py, src/castscan/params/data.py, src/castscan/params/denoise.py,
      src/castscan/params/measure.py, src/castscan/params/plan.py, src/castscan/params/recipe.py,
      src/castscan/params/train.py]

  train_pinpoint:
    cmd: ${python} -m stages.train pinpoint
    params: [seed, plan, train, pinpoint]
    outs: [models/pinpoint, metrics/training/pinpoint]
    deps: [data/prepared/source/ingest, data/prepared/source/labels, data/prepared/source/split,
      data/prepared/source/denoise/filter.json, stages/train.py,
      src/castscan/models/pinpoint, src/castscan/params/pinpoint.py,
      src/castscan/training, src/castscan/models/__init__.py, src/castscan/models/common, src/castscan/inference,
      src/castscan/transforms, src/castscan/model_card, src/castscan/images, src/castscan/structures,
      src/castscan/dataset/manifest.py, src/castscan/dataset/names.py, src/castscan/dataset/prepared.py,
      src/castscan/params/augment.py, src/castscan/params/data.py, src/castscan/params/denoise.py,
      src/castscan/params/measure.py, src/castscan/params/plan.py, src/castscan/params/recipe.py,
      src/castscan/params/train.py]

  transfer:
    desc: Fine-tunes source models on the target dataset, each beside a control.
    cmd: ${python} -m stages.transfer
    params: [seed, datasets, plan, train, transfer, yolov3pan, frcnn, yolov5, pinpoint]
    outs: [models/transfer, metrics/training/transfer]
    deps: [data/prepared, models/yolov3pan, models/frcnn, models/yolov5, models/pinpoint, stages/transfer.py,
      src/castscan/training, src/castscan/models, src/castscan/inference, src/castscan/dataset, src/castscan/transforms,
      src/castscan/model_card, src/castscan/images, src/castscan/structures, src/castscan/params]

  evaluate:
    desc: Scores every trained model on val and test.
    cmd: ${python} -m stages.evaluate
    params: [datasets, evaluate]
    outs: [results/evaluate, metrics/plots]
    metrics:
      - metrics/evaluate.json: {cache: false}
      - metrics/transfer.json: {cache: false}
    deps: [data/prepared, models/yolov3pan, models/frcnn, models/yolov5, models/pinpoint, models/transfer,
      stages/evaluate.py, src/castscan/evaluation, src/castscan/loading.py, src/castscan/inspector.py,
      src/castscan/models, src/castscan/inference, src/castscan/decision, src/castscan/dataset, src/castscan/transforms,
      src/castscan/model_card, src/castscan/images, src/castscan/structures, src/castscan/params]

  export:
    desc: Converts the detector to release to the fastest format that is as accurate on val.
    cmd: ${python} -m stages.export
    params: [datasets, release]
    outs: [models/export, results/export.json]
    deps: [data/prepared, models/yolov3pan, models/frcnn, models/yolov5, models/pinpoint, models/transfer,
      results/evaluate, stages/export.py, src/castscan/export, src/castscan/evaluation, src/castscan/loading.py,
      src/castscan/inspector.py, src/castscan/models, src/castscan/inference, src/castscan/decision,
      src/castscan/dataset, src/castscan/transforms, src/castscan/model_card, src/castscan/images,
      src/castscan/structures, src/castscan/params]

  train_anomaly:
    desc: Fits the anomaly model, if `verdict.referee` enables it.
    cmd: ${python} -m stages.train_anomaly
    params: [datasets]
    outs: [models/anomaly]
    deps: [results/check_release.json, data/prepared, models/export, stages/train_anomaly.py, src/castscan/release,
      src/castscan/training, src/castscan/export, src/castscan/evaluation, src/castscan/loading.py,
      src/castscan/inspector.py, src/castscan/models, src/castscan/inference, src/castscan/decision,
      src/castscan/dataset, src/castscan/transforms, src/castscan/model_card, src/castscan/images,
      src/castscan/structures, src/castscan/params]

  predict:
    desc: Fits the outlines, and stores the model's predictions so that a new threshold or rule runs no network.
    cmd: ${python} -m stages.predict
    params: [datasets, measure]
    outs: [models/uncalibrated, results/predict]
    deps: [models/anomaly, models/export, data/prepared, stages/predict.py, src/castscan/release,
      src/castscan/evaluation, src/castscan/loading.py, src/castscan/inspector.py, src/castscan/models,
      src/castscan/inference, src/castscan/decision, src/castscan/dataset, src/castscan/transforms,
      src/castscan/model_card, src/castscan/images, src/castscan/structures, src/castscan/params]

  release:
    desc: Sets the threshold on val, reports it on test, and writes the model for the line.
    cmd: ${python} -m stages.release
    params: [datasets, evaluate, verdict]
    outs: [models/release, results/release]
    metrics:
      - metrics/release.json: {cache: false}
    deps: [results/check_release.json, data/prepared, models/uncalibrated, results/predict, results/export.json,
      stages/release.py, src/castscan/release, src/castscan/evaluation, src/castscan/inference, src/castscan/decision,
      src/castscan/dataset, src/castscan/model_card, src/castscan/images, src/castscan/structures,
      src/castscan/text.py, src/castscan/params]

  register:
    desc: Adds the release to MLflow's model registry.
    cmd: ${python} -m stages.register
    outs: [results/register.json]
    deps: [models/release, stages/register.py, src/castscan/model_card, src/castscan/images, src/castscan/params]

  postprocess:
    desc: Outlines and measures the defects on the test images, and scores the outlines.
    cmd: ${python} -m stages.postprocess
    params: [datasets]
    outs: [results/postprocess]
    metrics:
      - metrics/outlines.json: {cache: false}
    deps: [data/prepared, models/release, stages/postprocess.py, src/castscan/release, src/castscan/evaluation,
      src/castscan/storage, src/castscan/visualization, src/castscan/loading.py, src/castscan/inspector.py,
      src/castscan/models, src/castscan/inference, src/castscan/decision, src/castscan/dataset, src/castscan/transforms,
      src/castscan/model_card, src/castscan/images, src/castscan/structures, src/castscan/params]

  device_bench:
    desc: Measures time, memory and power on each device.
    cmd: ${python} -m stages.device_bench
    params: [datasets, bench]
    outs: [results/device_bench]
    deps: [data/prepared, models/yolov3pan, models/frcnn, models/yolov5, models/pinpoint, models/uncalibrated,
      stages/device_bench.py, src/castscan/benchmark, src/castscan/export, src/castscan/loading.py,
      src/castscan/inspector.py, src/castscan/models, src/castscan/inference, src/castscan/decision,
      src/castscan/dataset, src/castscan/transforms, src/castscan/model_card, src/castscan/images,
      src/castscan/structures, src/castscan/params]

  report:
    desc: Writes the report as one HTML file.
    cmd: ${python} -m stages.report
    params:
      - params.yaml: null # the whole file, so that a misspelled section is noticed
    outs: [reports/index.html]
    deps: [data/prepared, models/release, metrics/training, metrics/evaluate.json, metrics/transfer.json,
      metrics/release.json, metrics/outlines.json, results/evaluate, results/release, results/postprocess,
      results/device_bench, stages/report.py, src/castscan/report, src/castscan/evaluation, src/castscan/inference,
      src/castscan/decision, src/castscan/dataset, src/castscan/model_card, src/castscan/images,
      src/castscan/structures, src/castscan/text.py, src/castscan/params]

plots:
  - Training loss:
      x: step
      y:
        metrics/training/yolov3pan/curve.csv: loss
        metrics/training/frcnn/curve.csv: loss
        metrics/training/yolov5/curve.csv: loss
        metrics/training/pinpoint/curve.csv: loss
  - Precision and recall:
      x: recall
      y:
        metrics/plots/yolov3pan.csv: precision
        metrics/plots/frcnn.csv: precision
        metrics/plots/yolov5.csv: precision
        metrics/plots/pinpoint.csv: precision
