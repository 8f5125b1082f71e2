"""The `gpueval` command."""

from gpueval.cli.commands import main

__all__ = ["main"]
