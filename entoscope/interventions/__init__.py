"""Edits, and the calls that measure what they do."""
