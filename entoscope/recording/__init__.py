"""`record`: what to keep, capturing it, and streaming it to a store."""
