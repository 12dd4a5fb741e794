"""Copies of an image with its regions filled from the background."""
