"""Measure latency, memory and power on local and remote devices."""
