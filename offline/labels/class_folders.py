"""Tell which class each folder of images stands for, and refuse where that is in doubt."""

from ...errors import InputError
from ...runtime.bundle.manifest import Output
from ..feed.matching import listed
from ..read.data import PATH, Data, folded

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def sorted_classes(data: Data, output: Output, classes: tuple[str, ...]) -> tuple[str, ...]:
    """The folders in `ImageFolder`'s order, where nothing else names the model's `classes`.

    That order is only a candidate, which the model's answers must confirm.
    """
    table, _ = next(data.read(data.rows))
    parents = {tuple(path.split("/")[:-1]) for path in table[PATH].to_pylist()} - {()}
    folders = sorted({parts[0] for parts in parents})
    known = set(map(folded, classes))
    if known & set(map(folded, folders)):
        return ()
    if len(output.row_shape) > 1:
        raise InputError(
            f"A folder's name is one class for an image, and {output} needs one for each pixel. "
            "Give a CSV file with the paths of images and masks, in the columns image and label."
        )
    deeper = {folded(name) for parts in parents for name in parts[1:]}
    if known & deeper or (deeper and _SPLITS & set(map(folded, folders))):
        raise InputError(
            f"The folders of {data.path} are not classes: {listed(folders, 5)}. Give the one that "
            "holds a folder for each class."
        )
    if all(map(str.isdigit, folders)):
        if not classes and len(set(map(len, folders))) > 1:
            raise InputError(
                "The folders are numbered, and ImageFolder would put 10 before 2, so their classes "
                "are in doubt. Give --classes in the order that the model was trained "
                "in, or pad the numbers with zeros if they are its indices."
            )
        return ()
    return () if classes or len(folders) != output.class_count else tuple(folders)
