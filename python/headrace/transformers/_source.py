"""Where a model's files come from."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from transformers import utils

from headrace import _core
from headrace._arguments import path_bytes
from headrace.transformers._arguments import Options

_HUB_DEFAULTS: Options = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "proxies": None,
    "revision": None,
    "subfolder": "",
    "token": None,
}


@dataclass(frozen=True)
class Source:
    """A repository on the hub, a folder or a file of weights."""

    name: str
    hub: Options
    trust_remote_code: bool
    code_revision: str | None

    @classmethod
    def take_from(cls, name: str, options: Options) -> "Source":
        """Removes its arguments from `options`."""
        _core.local_path(path_bytes(name))  # transformers would quote the secrets of a URL.
        hub = {key: options.pop(key, default) for key, default in _HUB_DEFAULTS.items()}
        hub["subfolder"] = hub["subfolder"] or ""
        trusts = bool(options.pop("trust_remote_code", False))
        return cls(name, hub, trusts, options.pop("code_revision", None))

    def at_commit_of_config(self) -> "Source":
        """All files must be of one commit, even if the branch moves during the load."""
        commit = None
        if not Path(self.name).exists():
            with suppress(OSError):  # Reading the config raises a better error.
                commit = utils.extract_commit_hash(self.fetch(utils.CONFIG_NAME), None)
        return replace(self, hub=self.hub | {"revision": commit}) if commit else self

    def fetch(self, file: str) -> str:
        """The local path of a file. Raises `OSError` if it cannot be had."""
        if not Path(self.name).is_dir():
            return str(utils.cached_file(self.name, file, **self.hub))
        path = Path(self.name, self.hub["subfolder"], file)
        if not path.is_file():
            raise FileNotFoundError(f"there is no {str(path)!r}")
        return str(path)

    def fetch_weights(self, file: str) -> str:
        """With its shards, if it is an index."""
        path = self.fetch(file)
        if file.endswith(".json") and not Path(self.name).is_dir():
            # Index and shards must be of one commit, even if the branch moves meanwhile.
            commit = Path(path).parents[len(PurePath(self.hub["subfolder"], file).parts) - 1].name
            hub = self.hub | {"revision": commit}
            if ".hrz." in file:  # Its text names the plain shards.
                shards = _core.shards_by_tensor(path_bytes(path)) or {}
                utils.hub.cached_files(self.name, sorted({*shards.values()}), **hub)
            else:
                utils.hub.get_checkpoint_shard_files(self.name, path, **hub)
        return path

    def has(self, file: str) -> bool:
        """Downloads nothing."""
        access = {key: self.hub[key] for key in self.hub.keys() - {"subfolder", "force_download"}}
        path = str(PurePath(self.hub["subfolder"], file))
        with suppress(OSError):
            return bool(utils.has_file(self.name, path, **access))
        return False
