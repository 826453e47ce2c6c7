"""TransformerLens's one private name that we use. If it goes, the names in messages only get longer."""


def shown_name(path: str) -> str:
    """A module's path without the steps that a bridge has put into it."""
    return path.replace("._original_component", "")
