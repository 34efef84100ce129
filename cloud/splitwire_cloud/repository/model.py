"""Which versions one name should have, as its files come, change and go. No I/O."""

from dataclasses import dataclass
from pathlib import Path

from splitwire_cloud.repository.layout import DEFAULT_FILE, Source, Stamp, natural_order

# A full disk or a busy GPU can mend without the file changing.
RETRY_S = 300.0


@dataclass
class _File:
    label: str
    # At the last scan. None if it was missing then.
    seen: Stamp | None
    tried: Stamp | None = None
    tried_at: float = 0
    # Of the last good bundle at this path.
    digest: str | None = None
    problem: str | None = None


class Model:
    def __init__(self, source: Source, keep_versions: int) -> None:
        self.source = source
        self.default: str | None = None
        self._keep_versions = keep_versions
        # The label that the `default` file names.
        self._wanted = source.default
        self._files: dict[Path, _File] = {}
        # Digests, the oldest first.
        self._overwritten: list[str] = []

    def observe(self, source: Source | None, now: float, *, is_first_scan: bool = False) -> list[Path]:
        """Gives the files to load. A change counts once two scans agree, so no copy is caught half done."""
        if source:
            # Editors take a file away for a moment when they save it, which must not undo a rollback.
            if source.default is not None or self.source.default is None:
                self._wanted = source.default
            self.source = source
        stamps = source.files if source else {}
        for path in self._files.keys() - stamps.keys():
            if self._files[path].seen is None:
                del self._files[path]
            else:
                self._files[path].seen = None
        due = []
        for path, stamp in stamps.items():
            file = self._files.setdefault(path, _File(self.source.label_of(path), None))
            is_worth_trying = stamp != file.tried or (file.problem and now - file.tried_at >= RETRY_S)
            if is_worth_trying and (stamp == file.seen or is_first_scan):
                file.tried, file.tried_at = stamp, now
                due.append(path)
            file.seen = stamp
        return due

    def loaded(self, path: Path, digest: str) -> None:
        file = self._files[path]
        if file.digest not in (None, digest):
            self._overwritten = [*(old for old in self._overwritten if old != file.digest), file.digest]
        file.digest, file.problem = digest, None

    def failed(self, path: Path, problem: str) -> None:
        self._files[path].problem = problem

    def settle(self) -> None:
        """Chooses the default. The running one stays until another can take over."""
        labelled, wanted = self._labelled(), self._wanted
        chosen = next(reversed(labelled.values()), None) if wanted is None else labelled.get(wanted)
        self.default = chosen or self.default
        in_files = {file.digest for file in self._files.values()}
        overwritten = [digest for digest in self._overwritten if digest not in in_files]
        self._overwritten = overwritten[max(0, len(overwritten) - self._keep_versions) :]

    @property
    def is_gone(self) -> bool:
        return not self._files

    def versions(self) -> dict[str, tuple[str, ...]]:
        """The labels of each digest that must be loaded."""
        labelled = self._labelled()
        digests = [*self._overwritten, *(file.digest for file in self._files.values()), self.default]
        return {
            digest: tuple(label for label in labelled if label and labelled[label] == digest)
            for digest in digests
            if digest
        }

    def problems(self) -> dict[str, str]:
        problems = {str(path): file.problem for path, file in self._files.items() if file.problem}
        wanted = self.source.default
        # A file that is still arriving is no problem yet.
        if wanted is not None and not any(
            file.label == wanted and (file.digest or not file.problem) for file in self._files.values()
        ):
            path = self.source.path / DEFAULT_FILE
            problems[str(path)] = f"{path} names {wanted!r}, but no bundle of that label can be loaded"
        return problems

    def _labelled(self) -> dict[str, str]:
        files = sorted(self._files.values(), key=lambda file: natural_order(file.label))
        return {file.label: file.digest for file in files if file.digest}
