"""One module per label format. Each parses label files into `ImageAnnotations`, without opening the images."""
