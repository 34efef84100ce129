"""Which category of a label file each of a model's classes stands for."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from splitwire_common.errors import SpecError

Method: TypeAlias = Literal["name", "order"]

# Darknet and Pascal VOC call these otherwise than COCO does.
_SYNONYMS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
}


def map_classes(
    labels: Sequence[str], class_count: int | None, categories: Mapping[int, str]
) -> tuple[dict[int, int], Method]:
    """Category IDs by class, and how they were found. Raises SpecError.

    Names decide if they account for every class or for every category.
    """
    ids = {_plain(name): category for category, name in categories.items()}
    by_name = {number: ids[_plain(label)] for number, label in enumerate(labels) if _plain(label) in ids}
    unmatched = [name for category, name in categories.items() if category not in by_name.values()]
    if by_name and len(ids) == len(categories) and (len(by_name) == len(labels) or not unmatched):
        return by_name, "name"
    by_order = dict(enumerate(sorted(categories)))
    if class_count != len(categories):
        order = (
            f"the model has {class_count or 'an unknown number of'} classes for {len(categories)} categories"
        )
    elif len(ids) == len(categories) and not by_name.items() <= by_order.items():
        order = "the names that they share are in another order"
    else:
        return by_order, "order"
    names = f"no class is called {unmatched[0]!r:.60}" if labels and unmatched else "the bundle has no labels"
    raise SpecError(
        f"the model's classes cannot be paired with the label file's categories: {names}, and {order}. "
        "Give `splitwire split --labels` the categories' names."
    )


def _plain(name: str) -> str:
    squeezed = re.sub(r"[\s_-]", "", name.casefold())
    return _SYNONYMS.get(squeezed, squeezed)
