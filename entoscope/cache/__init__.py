"""What a cache holds, and selecting from it."""
