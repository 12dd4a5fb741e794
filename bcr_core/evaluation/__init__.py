"""The verdict, the words that name an object, detectors and the papers' metrics."""
