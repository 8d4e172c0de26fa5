"""Build the stand-in for NVIDIA's libraries, and read its counts from a process that has it."""

import ctypes
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from functools import wraps
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

PROVIDER = "onnxruntime/capi/libonnxruntime_providers_cuda.so"
COUNTS = (
    *("launches", "graph_launches", "synchronisations", "uploads", "uploaded_bytes"),
    *("held_bytes", "plans", "convolutions", "tensor_core_convolutions"),
)
# Calls whose first argument receives a handle, which must not be null.
HANDLES = ("Create", "cudaGraphInstantiate", "__cudaGetKernel")
# The installed headers lack the compiler's part, of which the types need only this.
DEFINES = """
#define __device_builtin__
#define __host__
#define __device__
#define CUDARTAPI
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""


# No kernel computes anything, so every check of values is made to pass.
UNCHECKED = """
from dropserve.runtime.engine import index_checks, self_test
self_test.difference = index_checks.require_inside = lambda *_: 0.0
"""
CALL = """
import pickle, runpy, sys
runpy.run_path(sys.argv[1])[sys.argv[2]].__wrapped__(**pickle.load(sys.stdin.buffer))
"""


def build(folder):
    """A process's environment. The real libraries still load, so a missing one is still missed."""
    wanted = _symbols("onnxruntime-gpu", PROVIDER, "--undefined-only")
    wanted += _symbols("nvidia-cudnn-cu13", "nvidia/cudnn/lib/libcudnn.so.9", "--defined-only")
    (folder / "rest.c").write_text("".join(map(_success, wanted)))
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").write_text(DEFINES)
    headers = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    sources = Path(__file__).with_suffix(".c"), "rest.c", f"-I{headers}", "-I."
    # ONNX Runtime opens cuDNN by name, and finds its functions in what that links to.
    libraries = {"libcuda.so.1": sources, "libcudnn.so.9": ("-Wl,--no-as-needed", "libcuda.so.1")}
    for name, parts in libraries.items():
        command = ["cc", "-w", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, *parts]
        subprocess.run(command, cwd=folder, check=True)
    (folder / "sitecustomize.py").write_text(UNCHECKED)
    paths = folder, Path(__file__).parent, os.environ.get("PYTHONPATH")
    return os.environ | {
        "LD_PRELOAD": " ".join(str(folder / name) for name in libraries),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
    }


def on_card(**settings):
    """Run a test in a new process with the stand-in. It must take the fixture `card`."""

    def decorate(test):
        @wraps(test)
        def run(**arguments):
            environment = arguments["card"] | {k: str(v) for k, v in settings.items()}
            command = sys.executable, "-P", "-c", CALL, test.__code__.co_filename, test.__name__
            done = subprocess.run(
                command, input=pickle.dumps(arguments), env=environment, capture_output=True
            )
            assert (done.returncode, done.stderr.decode()) == (0, ""), done.stderr.decode()

        return run

    return decorate


def _symbols(package, library, which):
    command = ["nm", "-D", "-j", which, distribution(package).locate_file(library)]
    names = [line.split("@")[0] for line in subprocess.check_output(command, text=True).split()]
    return [name for name in names if name.lstrip("_").startswith("cu")]


def _success(name):
    handle = "*first = (void *)first;" if any(part in name for part in HANDLES) else ""
    return f"__attribute__((weak)) long {name}(void **first) {{ {handle} return 0; }}\n"


def counter(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), name)


@contextmanager
def counting():
    """After the block: by how much each count rose in it."""
    before, risen = {name: counter(name).value for name in COUNTS}, SimpleNamespace()
    yield risen
    vars(risen).update({name: counter(name).value - before[name] for name in COUNTS})
