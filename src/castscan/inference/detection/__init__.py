"""Multi-scale, tiled object detection."""
