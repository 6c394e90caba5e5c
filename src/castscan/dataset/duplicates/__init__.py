"""Near-duplicate detection: edited copies and repeated captures of an image, from its pixels."""
