"""Text, tokens and their labels."""
