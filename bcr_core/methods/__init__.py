"""One module or package per method, and the method registry."""
