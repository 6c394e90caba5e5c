"""Pure functions from detections to a verdict. Nothing here reads pixels."""
