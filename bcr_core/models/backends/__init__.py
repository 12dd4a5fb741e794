"""Judges without gradients: stock checkpoints and endpoints."""
