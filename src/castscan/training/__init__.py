"""Derive a plan from the training split, and train a detector."""
