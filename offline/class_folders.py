"""Tell which class each folder of images stands for, and refuse where that is in doubt."""

from ..errors import InputError
from ..runtime.manifest import Output
from .data import PATH, Data, folded
from .matching import listed

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def folder_classes(data: Data, output: Output) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The classes' names in order, and a note on any choice that was made for the user."""
    table, _ = next(data.read(data.rows))
    parents = {tuple(path.split("/")[:-1]) for path in table[PATH].to_pylist()} - {()}
    folders, classes = sorted({parts[0] for parts in parents}), output.class_names
    known = set(map(folded, classes))
    if known & set(map(folded, folders)):
        return classes, ()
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
                "are in doubt. Export the model with --labels in the order that it was trained "
                "in, or pad the numbers with zeros if they are its indices."
            )
        return classes, ("The folders' names are taken as class indices.",)
    if len(folders) != output.class_count:
        return classes, ()
    note = f"The classes are taken to be the folders, sorted: {listed(folders, 5)}."
    return tuple(folders), (note,)
