"""Perturbations, surrogate models and the optimisation loop."""
