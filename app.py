"""Starts the page; the Space's entry point."""

from ui.server import serve

if __name__ == "__main__":
    serve()
