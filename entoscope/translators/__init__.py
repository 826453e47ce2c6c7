"""Finding, reading and writing translators."""
