"""Detect images that are outside the training distribution."""
