"""The config interface: a thin layer that turns a config into calls of the functions, and writes files."""
