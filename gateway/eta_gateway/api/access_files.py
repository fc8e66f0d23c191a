"""Reads the keys and their policies, and reads them again when their files change."""

import asyncio
import logging
import re
from collections.abc import Callable
from pathlib import Path

from eta_gateway.api.access import Keys, split_key
from eta_gateway.policies import KeyPolicy, did_you_mean, parse_policies
from eta_gateway.settings import Settings, parse_keys, parse_variables, read_text
from eta_service.errors import StartupError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_KEYS = "ETA_API_KEYS"

_Texts = dict[Path, str | tuple[str]]
"""Each file's text, or in a tuple why it has none."""


class AccessFiles:
    """Building it raises `StartupError` for any problem. A reload only reports one.

    Files are compared by their content, which works however they were replaced: in place, by a
    rename, or by swapping a symbolic link as Kubernetes does.
    """

    def __init__(self, settings: Settings, env_file: Path | None = None) -> None:
        # A pipe, as from `<(sops -d ...)`, can be read only once.
        self._env_file = env_file if env_file and env_file.is_file() else None
        self._keys_file, self._policies_file = settings.api_keys_file, settings.policies
        files = [file for file in (self._env_file, self._keys_file, self._policies_file) if file]
        self._texts = _read(files)
        self._watched = [file for file in files if file.is_file()]
        self._default = KeyPolicy.from_settings(settings)
        self._inline = [key.get_secret_value() for key in settings.api_keys]
        self._listed: list[str] = []
        self._tables: dict[str, KeyPolicy] = {}
        self._variables: dict[str, str] | None = None
        self.keys = Keys(self._default, required=settings.has_keys)
        self.problems = self._load()
        if self.problems:
            raise StartupError(" ".join(self.problems))

    async def watch(self, on_reload: Callable[[], None]) -> None:
        previous = self._texts
        while self._watched:
            await asyncio.sleep(POLL_SECONDS)
            texts = self._texts | await asyncio.to_thread(_read, self._watched)
            # Twice the same, since a file that is being saved is empty for a moment.
            if texts == previous != self._texts:
                self.reload(texts)
                on_reload()
            previous = texts

    def reload(self, texts: _Texts | None = None) -> None:
        self._texts = texts or self._texts | _read(self._watched)
        self.problems = self._load()
        for problem in self.problems:
            log.warning("keys or policies are wrong", extra={"problem": problem})
        log.info("keys and policies reloaded", extra={"names": sorted(self.keys.policies)})

    def _load(self) -> list[str]:
        """Each file stands alone, so that a bad one cannot keep a key of another alive."""
        problems: list[str] = []
        for file, load in (
            (self._env_file, self._load_variables),
            (self._keys_file, self._load_keys),
            (self._policies_file, self._load_policies),
        ):
            if file is None:
                continue
            if isinstance(text := self._texts[file], tuple):
                problems += text
                continue
            try:
                load(text, file)
            except StartupError as error:
                problems.append(str(error))
        self.keys.replace(self._inline + self._listed, self._tables)
        if not self.keys.policies:
            problems.append(f"{self._keys_file or _KEYS} holds no key, so nobody can call.")
        return problems

    def _load_variables(self, text: str, file: Path) -> None:
        try:
            variables = parse_variables(text, file)
            self._inline = parse_keys(variables.pop(_KEYS, ""), _KEYS)
        except StartupError:
            # Keys from the environment are not the file's to take away.
            from_environment = parse_variables("", file).get(_KEYS)
            self._inline = _still_in(from_environment or text, self._inline)
            raise
        if self._variables is None:
            self._variables = variables
        elif changed := {name for name, _ in variables.items() ^ self._variables.items()}:
            log.warning("these settings need a restart", extra={"settings": sorted(changed)})

    def _load_keys(self, text: str, file: Path) -> None:
        try:
            self._listed = parse_keys(",".join(_uncommented(text).splitlines()), str(file))
        except StartupError:
            self._listed = _still_in(text, self._listed)
            raise

    def _load_policies(self, text: str, file: Path) -> None:
        tables = parse_policies(text, file, self._default)
        named = (split_key(entry)[0] for entry in self._inline + self._listed)
        names = {name.lower() for name in named if name}
        unknown = [f"[{name}]{did_you_mean(name, names)}" for name in tables if name not in names]
        # A table may outlast its key or come before it. But a new one that takes the place of a
        # key's own is a misspelling, which must not cost that key its policy.
        new = tables.keys() - names - self._tables.keys()
        if not (new and names & self._tables.keys() - tables.keys()):
            self._tables = tables
        if unknown:
            raise StartupError(f"No key, as NAME:KEY, has the name {', '.join(unknown)} of {file}.")


def _read(files: list[Path]) -> _Texts:
    texts: _Texts = {}
    for file in files:
        try:
            texts[file] = read_text(file)
        except StartupError as error:
            texts[file] = (str(error),)
    return texts


def _uncommented(text: str) -> str:
    return re.sub(r"(?m)(^|\s)#.*", r"\1", text)


def _still_in(text: str, entries: list[str]) -> list[str]:
    """Of a bad file's last good keys, those that nobody has taken out of it."""
    text = _uncommented(text)
    return [key for key in entries if re.search(rf"(?<![\w-]){re.escape(key)}(?![\w-])", text)]
