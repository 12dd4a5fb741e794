"""Object detection, segmentation, OCR and barcode decoding."""
