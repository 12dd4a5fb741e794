"""Forward passes: the vision tower, prompt batching, decoding and caches."""
