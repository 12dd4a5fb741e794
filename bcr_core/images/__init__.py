"""Image input and output, boxes, masks and regions."""
