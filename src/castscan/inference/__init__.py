"""Detection, segmentation, anomaly scoring and input validation for one image. Does not import torch."""
