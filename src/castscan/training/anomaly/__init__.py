"""Fit the anomaly model."""
