"""Loading a model that entoscope owns."""

import contextlib
import json
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from entoscope.errors import argument, first_line
from entoscope.internals.of_torch import named_modules
from entoscope.kernels.devices import Device, free_memory, require_dtype, resolve_device
from entoscope.memory import in_bytes
from entoscope.model import checks, wrapping
from entoscope.model.families import auto_class, kind_of
from entoscope.model.identity import identify
from entoscope.model.interface import Findings, Model
from entoscope.model.passes import Runner, caller_logits, our_forwards
from entoscope.model.provenance import checkpoint_folder, safetensors_files
from entoscope.model.speedups import faster_forwards
from entoscope.model.user_code import UserCode
from entoscope.text.encoder import Encoder, load_tokenizer

_DTYPES = ("float32", "bfloat16", "float16", "float64", "auto")
_ADAPTER = "adapter_config.json"


class Checkpoint(NamedTuple):
    """A model that is named, to be loaded when it is needed."""

    name: str
    revision: str | None = None
    dtype: str = "float32"


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str | torch.dtype = "float32",
    device: Device = None,
    tokenizer: Any = None,
) -> Model:
    """Load a language model, to go wherever a model does. It never runs code from the repository.

    The result owns its weights. So it is checked once and never hashed again, its caches refer to its weights without
    copying them, and dropping it and its caches frees them.

    Args:
        name_or_folder: A hub name or a folder. One that holds a LoRA adapter is merged into its base model.
        revision: A branch, tag or commit on the hub.
        dtype: "float32", "bfloat16", "float16", "float64", or "auto" for the checkpoint's own.
        device: By default CUDA if there is one.
        tokenizer: A name, a folder or an object, in place of the model's own.

    Example:
        >>> model = es.load("gpt2")
        >>> es.generate(model, "One, two, three,", max_tokens=1).text.item()
        ' four'
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise ValueError(
            f"load takes a hub name or a folder, not a {type(name_or_folder).__name__}. Pass a model object straight "
            "to record."
        )
    source = Checkpoint(os.fspath(name_or_folder), revision, str(dtype).removeprefix("torch."))
    given = None if tokenizer is None else Encoder(tokenizer).source
    return _load(source, resolve_device(device), given)


_latest: dict[Any, Model] = {}
_latest_lock = threading.Lock()


def latest(source: Checkpoint, device: torch.device) -> Model:
    """`load`, which keeps the last model so that a name can be used again at no cost."""
    key = source, device, _stamps(source.name)
    with _latest_lock:
        if key not in _latest:
            _latest.clear()  # first, to make room
            _latest[key] = _load(source, device, None)
        return _latest[key]


def _stamps(name: str) -> tuple[Any, ...]:
    """What changes when a folder's files do, or those of an adapter's base."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return ()
    stats = [(file.resolve(), file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
    stamps = tuple((file, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size) for file, stat in stats)
    base = _adapter_base(Checkpoint(str(folder)))
    return stamps + (_stamps(base.name) if base and not Path(base.name, _ADAPTER).exists() else ())


def _load(source: Checkpoint, device: torch.device, tokenizer: Any) -> Model:
    source = _checked(source)
    base = _adapter_base(source)
    with torch.inference_mode(False):
        try:
            model = _read(base or source, device, source.name)
        except ValueError as error:
            if base in (None, source):
                raise
            raise ValueError(f"The {_ADAPTER} of {source.name!r} names its base model. {error}") from error
        model = (_with_adapter(model, source) if base else model).to(device).requires_grad_(False)
        probe = checks.forked_batch(len(model.get_input_embeddings().weight), kind_of(model.config))
        with _loading(source):
            logits = [caller_logits(model, (), (), probe)]
        dtype = model.dtype
        anatomy = wrapping.anatomy_of(model, source.name)
    if tokenizer is None:
        tokenizer = published_tokenizer([each[:2] for each in (source, base) if each])
    snapshot = checkpoint_folder(source.name, source.revision, _ADAPTER if base else "config.json")
    commit = snapshot.name if snapshot and not Path(source.name).is_dir() else ""
    findings = Findings(
        source.name, identify(anatomy), lambda: tokenizer, commit, source.revision or "main", owned=True
    )
    modules = named_modules(anatomy.model, anatomy.root)
    forwards = our_forwards(anatomy, dtype, modules, faster_forwards(modules))
    runner = Runner(anatomy, dtype, (), forwards, threading.RLock(), UserCode([], []), {})
    loaded = Model(runner, findings, lambda *_: logits.pop())
    weakref.finalize(loaded, _dismantle, list(modules)).atexit = False
    loaded.verify()
    return loaded


def _dismantle(modules: Iterable[nn.Module]) -> None:
    """A bridge is full of cycles, so its weights would otherwise wait for the garbage collector."""
    for module in modules:
        vars(module).clear()


def _checked(source: Checkpoint) -> Checkpoint:
    if source.dtype not in _DTYPES:
        raise ValueError(f"A model cannot be loaded as {source.dtype!r}. Use one of: {', '.join(_DTYPES)}.")
    if source.revision is not None and not (isinstance(source.revision, str) and source.revision):
        raise ValueError(f"{argument('revision', source.revision)} names no revision. Give a branch, tag or commit.")
    folder = Path(source.name).expanduser()
    if not (source.name and folder.is_dir()):
        if folder.is_file() or source.name.startswith((".", "~")) or folder.is_absolute():
            cause = "it is a file" if folder.is_file() else "there is no such folder"
            raise ValueError(f"Model {source.name!r} could not be loaded: {cause}. Give the folder that holds it.")
        return source
    if (folder / "zarr.json").exists():
        raise ValueError(f"{source.name!r} is a store, not a model. Open it with open_cache, or --cache.")
    if source.revision is not None:
        raise ValueError(f"{source.name!r} is a folder, which has no revisions. Leave {argument('revision')} out.")
    return source._replace(name=str(folder))


def load_config(name: str, revision: str | None = None) -> Any:
    from transformers import AutoConfig

    with _loading(Checkpoint(name, revision)):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def published_tokenizer(sources: Sequence[tuple[str, str | None]]) -> Any:
    """That of the first name and revision that has one, or None."""
    for name, revision in sources:
        with contextlib.suppress(ValueError):
            if name:
                return Encoder(load_tokenizer(name, revision)).source
    return None


def _adapter_base(source: Checkpoint) -> Checkpoint | None:
    """The model that `source` is an adapter for, if it is one."""
    from transformers.utils import find_adapter_config_file

    with _loading(source):
        file = find_adapter_config_file(source.name, revision=source.revision)
        if file is None:
            return None
        settings = json.loads(Path(file).read_text(encoding="utf-8-sig"))
        if Path(source.name, "config.json").exists() and safetensors_files(Path(source.name)):
            return source  # its base is beside it
        if not settings.get("base_model_name_or_path"):
            raise ValueError(f"Its {_ADAPTER} has no base_model_name_or_path.")
        return Checkpoint(settings["base_model_name_or_path"], settings.get("revision"), source.dtype)


def _read(source: Checkpoint, device: torch.device, shown: str) -> Any:
    from safetensors import safe_open
    from transformers import GenerationConfig
    from transformers.utils import logging

    config, folder = load_config(source.name, source.revision), Path(source.name)
    loader = auto_class(config, shown)
    dtype = config.dtype if source.dtype == "auto" else getattr(torch, source.dtype)
    with _loading(source), torch.device("meta"):
        outline = loader.from_config(load_config(*source[:2]), trust_remote_code=False)
    require_dtype(dtype, device)
    _require_room(shown, outline.num_parameters(), dtype or torch.float32, device)
    options = {"dtype": dtype or "auto", "output_loading_info": True, "ignore_mismatched_sizes": True}
    with _loading(source), contextlib.ExitStack() as stack:
        if kind_of(config) == "masked":  # whose checkpoints hold heads for other tasks too, which it would list
            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        if files := safetensors_files(folder):
            # transformers would map these files, and a later write to one would then change the weights.
            opened = [stack.enter_context(safe_open(file, "pt", backend="pread")) for file in files]
            slices = {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118
            state = slices if dtype else {key: piece[...] for key, piece in slices.items()}
            model, report = type(outline).from_pretrained(None, config=outline.config, state_dict=state, **options)
            if (folder / "generation_config.json").is_file():
                model.generation_config = GenerationConfig.from_pretrained(folder)
        else:
            model, report = loader.from_pretrained(
                source.name, revision=source.revision, trust_remote_code=False, **options
            )
            for parameter in model.parameters():
                # gpt2's lie at odd addresses in their mapped file, where a short pass reads them a fifth slower.
                if folder.is_dir() or parameter.data_ptr() % parameter.itemsize:
                    parameter.data = parameter.data.clone()
    for key, held, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"The checkpoint {source.name!r} has {key!r} in the shape {tuple(held)}, and its config.json asks for "
            f"{tuple(wanted)}. Restore the config.json that it was saved with."
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"The checkpoint {source.name!r} lacks {len(missing)} of a language model's weights, such as "
            f"{missing[0]!r}, which would be left random. Use one with the head that predicts tokens."
        )
    return model


def _require_room(name: str, count: int, dtype: torch.dtype, device: torch.device) -> None:
    needed, free = count * dtype.itemsize, free_memory(device)
    if needed > free:
        remedy = "Use a smaller model, or a device with more memory."
        if 2 * count <= free:
            remedy = f"It takes {in_bytes(2 * count)} with {argument('model_dtype', 'bfloat16', function='dtype')}."
        raise MemoryError(
            f"{name!r} needs {in_bytes(needed)} in {str(dtype).removeprefix('torch.')}, and {device} has "
            f"{in_bytes(free)} free. {remedy}"
        )


def _with_adapter(model: Any, source: Checkpoint) -> Any:
    try:
        from peft import PeftModel
    except ImportError as error:
        raise ValueError(f"{source.name!r} is an adapter, which takes PEFT to load. Run: pip install peft") from error
    with _loading(source), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected) adapter keys")  # they would be left out
        adapted = PeftModel.from_pretrained(model, source.name, revision=source.revision)
        if adapted.active_peft_config.is_prompt_learning:
            raise ValueError("It adds virtual tokens, and only an adapter that changes weights can be merged.")
        for module in adapted.modules():  # merging is in place, and must not reach the other half of a tied pair
            if hasattr(module, "get_base_layer") and hasattr(base := module.get_base_layer(), "weight"):
                base.weight = nn.Parameter(base.weight.clone(), requires_grad=False)
        return adapted.merge_and_unload().eval()


@contextlib.contextmanager
def _loading(source: Checkpoint) -> Iterator[None]:
    from transformers.utils import logging

    shows_bars = logging.is_progress_bar_enabled()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # the hub, each file format and each architecture has its own
        at, what = (f" at revision {source.revision!r}", "name and revision") if source.revision else ("", "name")
        remedy = f"Check the {what} on huggingface.co and your connection, or give a folder that holds the model."
        if source.name and Path(source.name).is_dir():
            remedy = "Check that its config and weights are whole and belong together, or save it again."
        raise ValueError(f"Model {source.name!r} could not be loaded{at}: {first_line(error)} {remedy}") from error
    finally:
        if shows_bars:
            logging.enable_progress_bar()
