"""Fitting translators on a model, and evaluating them."""
