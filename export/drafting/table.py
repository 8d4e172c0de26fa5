"""A scikit-learn transformer's part in an export: it encodes the example, and then the requests."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ..draft import Draft
from ..interface.transforms import is_transformer
from ..options import InterfaceOptions

if TYPE_CHECKING:
    from ..interface.encoding.table import ProvenTable


def encode_example(interface: InterfaceOptions) -> tuple[InterfaceOptions, ProvenTable | None]:
    """The options as the network itself sees them, and the encoding that stands before it."""
    if not is_transformer(interface.preprocessing):
        return interface, None
    # scikit-learn is slow to import, and no other export needs it.
    from ..interface.encoding.table import read_table

    table = read_table(
        interface.preprocessing, interface.example, interface.specs, interface.columns
    )
    return replace(interface, example=table.example, columns=None, preprocessing=None), table


def add_table(draft: Draft, table: ProvenTable | None) -> Draft:
    if table is None:
        return draft
    table.require_fit(draft.manifest.inputs)
    # Any names that the network's own columns have are not those of a request.
    draft = draft.with_fields(table=table.encoding, columns=None)
    return draft.with_checks(table.check).with_notes(*table.notes(draft.manifest.inputs))
