"""`bcr doctor` and `bcr speed`."""
