"""Progress bars."""

from tqdm.auto import tqdm


def progress_bar(progress: bool | None, description: str, total: int | None, unit: str) -> tqdm:
    """By default the bar appears on a terminal or in a notebook, once the work has taken two seconds."""
    disable = None if progress is None else not progress
    delay = 0 if progress else 2
    return tqdm(desc=description, total=total, unit=unit, unit_scale=True, disable=disable, delay=delay, leave=False)
