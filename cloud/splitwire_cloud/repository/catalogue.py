"""What clients can see, and how they ask for it. A client's words are only ever keys, never paths."""

from collections.abc import Sequence

from splitwire_cloud.repository.version import Version
from splitwire_common.errors import ModelNotFoundError

# Otherwise a label that is gone, such as "3", could pass for the start of some digest.
_MIN_PREFIX = 8


class Catalogue:
    def __init__(self, versions: Sequence[Version] = (), defaults: Sequence[Version] = ()) -> None:
        self.versions = list(versions)
        self.defaults = {version.name: version for version in defaults}
        self.by_digest = {version.digest: version for version in (*versions, *defaults)}
        self._by_name: dict[str, list[Version]] = {}
        for version in versions:
            self._by_name.setdefault(version.name, []).append(version)

    def find(self, name: str, version: str) -> Version:
        if not name and len(self._by_name) == 1:
            (name,) = self._by_name
        if name not in self._by_name:
            if not self._by_name:
                raise ModelNotFoundError(
                    f"has no model {name!r:.200}, nor any other" if name else "has no models"
                )
            problem = f"has no model {name!r:.200}" if name else "has several models, so name one"
            raise ModelNotFoundError(f"{problem}; it serves {', '.join(sorted(self._by_name)):.2000}")
        if not version and name in self.defaults:
            return self.defaults[name]
        candidates = self._by_name[name]
        matches = [each for each in candidates if version in each.labels]
        if not matches and len(version) >= _MIN_PREFIX:
            matches = [each for each in candidates if each.digest.startswith(version)]
        if len(matches) != 1:
            missing = f"version {version!r:.200}" if version else "default version"
            tags = ", ".join(each.tag for each in candidates)
            raise ModelNotFoundError(f"has no {missing} of the model {name!r}; it has {tags:.2000}")
        return matches[0]
