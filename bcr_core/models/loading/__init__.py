"""The model catalogue, Hub downloads, devices and memory."""
