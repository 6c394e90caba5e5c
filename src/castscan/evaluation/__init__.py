"""Score detections against the ground truth, independently of the network."""
