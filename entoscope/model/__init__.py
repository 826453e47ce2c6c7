"""The only code that touches transformer_lens or a live model. Both load on first use."""
