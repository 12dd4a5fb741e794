"""GHOST: the mapper and its training, the embedding search, and the decoder."""
