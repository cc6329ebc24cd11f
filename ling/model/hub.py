"""From what a user calls a model to a folder on this machine."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

from ling.model.config import INDEX, ModelConfig, ModelError

# Never a checkpoint's own code, pickles, or copies of the weights in other formats.
SMALL_FILES = [
    "*config.json",
    "tokenizer.*",
    "*tokens*.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "LICENSE*",
]
_WEIGHT_FILES = ["model*.safetensors"]
_QUIET_SECONDS = 2


class _LateBar(tqdm):
    """Stays hidden for a download that is quick, or already done."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": _QUIET_SECONDS, "mininterval": 1})

    def refresh(self, *args: Any, **options: Any) -> None:
        if not self.disable and self.format_dict["elapsed"] >= _QUIET_SECONDS:
            super().refresh(*args, **options)


def find_model(name: str | Path, weights: bool = True) -> Path:
    """A folder as it is, or a hub id's folder once its config, its tokenizer and perhaps its weights are downloaded."""
    folder = _local_folder(name)
    if folder is None:
        read_config(name)  # refuses an unsupported model before the long download
        folder = _download(str(name), [*SMALL_FILES, INDEX, *(_WEIGHT_FILES if weights else [])])
    return folder


def read_config(name: str | Path) -> ModelConfig:
    """The config of a folder or a hub id, downloading nothing else."""
    folder = _local_folder(name) or _download(str(name), ["config.json", "generation_config.json"])
    return ModelConfig.from_folder(folder)


def _local_folder(name: str | Path) -> Path | None:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        if path.name == "config.json":
            return path.parent
        raise ModelError(f"{path} is a file. Name a folder that holds config.json and safetensors weights.")
    if isinstance(name, Path) or name.startswith(("/", ".", "~")):
        raise ModelError(f"There is no folder {path}. Name a model's folder or its hub id.")
    return None


def _download(name: str, patterns: list[str]) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    repository = name.removeprefix("https://huggingface.co/").removeprefix("hf://").rstrip("/")
    try:
        return Path(
            hub.snapshot_download(repository, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_LateBar)
        )
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise ModelError(
            f"{name} is neither a folder nor a model that the hub lets you read. "
            "Check the spelling; a private or gated model needs HF_TOKEN."
        ) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0].removeprefix("Got: HfHubHTTPError: ").replace(": None.", ".")
        raise ModelError(
            f"{name} is not a folder, and downloading it failed: {cause} Check the name, or try again."
        ) from None
