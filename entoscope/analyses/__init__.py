"""Questions about a model that a cache can answer: attribution, search and circuits."""
