"""What a cache holds, and how it is recorded, selected from and stored."""
