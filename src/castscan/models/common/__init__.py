"""Backbones, weights and the protocol that all detectors share."""
