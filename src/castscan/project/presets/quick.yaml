# At most 150 s per detector on two cores.
pinpoint: {steps: 1300}
yolov3pan: {steps: 1200}
frcnn: {steps: 1200}
yolov5: {steps: 900}
