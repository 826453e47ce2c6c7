"""The only code that touches TransformerLens or a running model. The rest of the package sees `Model` alone."""
