"""The routes that a plan weighs."""

from collections.abc import Iterable

from splitwire_common.manifest import Manifest
from splitwire_common.pictures import ImageSetting, is_available
from splitwire_common.routes import RouteOption, image_option, route_options

# For a bundle that has figures for none.
_USUAL_PICTURES = (
    ImageSetting("jpeg", 60),
    ImageSetting("jpeg", 85),
    ImageSetting("jpeg", 95, chroma="444"),
    ImageSetting("webp", 80),
    ImageSetting("avif", 68),
)


def offered_options(manifest: Manifest, extra: Iterable[RouteOption] = ()) -> list[RouteOption]:
    """An extra option replaces the bundle's of the same name."""
    options = route_options(manifest)
    if manifest.spec.head and not any(route.fit and route.fit.uploads for route in manifest.routes):
        options += [image_option(manifest, each) for each in _USUAL_PICTURES if is_available(each.codec)]
    by_name = {option.name: option for option in (*options, *extra)}
    return sorted(by_name.values(), key=lambda option: ("split", "image", "local").index(option.kind))


def is_exact(manifest: Manifest, option: RouteOption) -> bool:
    """Whether the route gives the unsplit model's answers by construction."""
    if option.picture:
        return option.picture.codec == "png"
    return not manifest.routes[option.index].is_lossy
