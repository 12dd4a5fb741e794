"""Cue, a method that needs no GPU: it perturbs one region towards the text embedding of the object's name."""
