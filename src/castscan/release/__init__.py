"""Calibrate and validate the production model."""
