"""Libraries' Monte Carlo wrappers, which make all their samples in one call."""

from torch import nn
from torch.nn.modules.dropout import _DropoutNd


def one_sample_per_call(model: nn.Module) -> list[str]:
    """Make torch-uncertainty's `mc_dropout` answer each row once, and say so. Changes the model."""
    notes = []
    for module in model.modules():
        if not _is_mc_dropout(module):
            continue
        vars(module)["num_estimators"] = 1
        notes.append(
            "mc_dropout's num_estimators is not kept: ask uncertainty for that many samples."
        )
        # With `last_layer`, the wrapper's own samples leave the other dropout layers off.
        for layer in module.modules():
            if isinstance(layer, _DropoutNd) and layer not in vars(module)["filtered_modules"]:
                layer.p = 0.0
    return notes


def _is_mc_dropout(module: nn.Module) -> bool:
    library = any(kind.__module__.startswith("torch_uncertainty.") for kind in type(module).mro())
    return library and {"num_estimators", "filtered_modules"} <= vars(module).keys()
