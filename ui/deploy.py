"""The entry point of `python -m ui.deploy USER/NAME`."""

import typer

from .hosting.deployment import deploy_space

if __name__ == "__main__":
    typer.run(deploy_space)
