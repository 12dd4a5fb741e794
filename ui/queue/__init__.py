"""Tasks, jobs, the scheduler and the worker. This package does not import Gradio."""
