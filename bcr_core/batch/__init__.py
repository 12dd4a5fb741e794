"""Conceal albums and case lists into one output directory, resumably."""
