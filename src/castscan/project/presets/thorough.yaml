# At most 30 minutes for pinpoint and 10 for each of the others, on two cores.
augment: {copies: 200}
plan: {fine_below: 16}
pinpoint: {backbone: mobilenetv2_100.ra_in1k, steps: 4000, decay: 0.05, mining: 3, flips: true}
yolov3pan: {steps: 4000}
frcnn: {steps: 4000}
yolov5: {steps: 3000}
verdict: {referee: vit_small_patch14_dinov2.lvd142m}
