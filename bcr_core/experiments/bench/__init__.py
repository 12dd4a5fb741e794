"""The concealment benchmark: `bcr bench` and `bcr report`."""
