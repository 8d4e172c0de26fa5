"""The errors that dropserve raises on purpose. Each says what happened and what to do."""


class DropserveError(Exception):
    """The base of every error below."""


class ExportError(DropserveError):
    """The model cannot be exported as the network that its owner validated."""


class StochasticModelError(ExportError):
    """The model is still random in eval mode."""


class BundleError(DropserveError):
    """A bundle or an ONNX file is missing, damaged or not what it should be."""


class DeviceError(DropserveError):
    """The device cannot run the model."""


class DeviceLostError(DeviceError):
    """The device can run nothing more in this process. Only a new process gets it back."""


class InputError(DropserveError, ValueError):
    """An input or an option is not what the model takes."""


class UncertaintyUnavailableError(DropserveError):
    """The bundle has no sampler."""
