"""The published translators, on the Hugging Face hub."""

import re
import shlex
from pathlib import Path
from typing import Any

from entoscope.errors import first_line
from entoscope.files import cause_of

SPACE = "AlignmentResearch/tuned-lens"


def how_to_fit(name: str, revision: str = "", kind: str = "decoder") -> str:
    """The remedy when there are no translators."""
    rest = shlex.join(["translators/", "--model", name, *["--revision", revision] * bool(revision)])
    if kind != "decoder":
        return f"Fit your own: `entoscope fit corpus.txt {rest}`, or fit_translators(model, texts)."
    return f"Fit your own, with no text: `entoscope fit {rest}`, or fit_translators(model)."


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*){0,2}", name))


def hub_id(name: str) -> str:
    """The space files OpenAI's models under their old names."""
    return name.removeprefix("openai-community/")


def download(name: str, remedy: str) -> Path:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import httpx

    for file in ("config.json", "params.pt"):
        where: dict[str, Any] = {"repo_id": SPACE, "filename": f"lens/{hub_id(name)}/{file}", "repo_type": "space"}
        try:
            held = try_to_load_from_cache(**where)
            path = held if isinstance(held, str) else hf_hub_download(**where)
        except errors.RemoteEntryNotFoundError as error:
            raise ValueError(
                f"No translators are published for {name!r}, and no folder has that name. {remedy}"
            ) from error
        except (OSError, httpx.HTTPError, errors.XetDownloadError, RuntimeError) as error:  # the last is hf_xet's
            cause = f"{first_line(error)} Try again."
            if isinstance(error, OSError) and error.filename:
                cause = f"the hub's cache {constants.HF_HUB_CACHE} cannot be written: {cause_of(error)} Set HF_HOME."
            raise ValueError(
                f"No folder is named {name!r}, and translators for it could not be fetched from the space {SPACE}: "
                f"{cause} {remedy}"
            ) from error
    return Path(path).parent
