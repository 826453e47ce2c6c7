"""The `entoscope` command. Heavy libraries load inside each command, so that `--help` is quick."""

from entoscope.cli.app import main as main
