"""Read, audit, group and split labeled images."""
