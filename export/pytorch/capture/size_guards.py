"""Try the sizes at which the user's code takes a path that the graph does not hold."""

from collections.abc import Iterator, Mapping, Sequence

from ....errors import ExportError
from ...reference.trials import Trial, Trials
from .tracing import Guard

# Near the example every size is tried. Farther off, a test is taken to be a bound.
_NEAR = 128
_FARTHEST = 1 << 20
# A trial may be this many times as large as the example, or hold this many elements.
_GROWTH = 64
_ELEMENTS = 1 << 21


def cross_guards(
    guards: Sequence[Guard], trials: Trials, example: Trial, limits: Mapping[str, int]
) -> tuple[list[tuple[Guard, Trial]], dict[str, int]]:
    """A trial on the far side of each guard; or a limit, where a bound cannot be crossed."""
    crossings, limits = [], dict(limits)
    elements = sum(array.size for array in example.inputs.values())
    for guard in guards:
        for axis in sorted(
            {guard.axes.get(symbol, "") for symbol in guard.condition.free_symbols} - {""}
        ):
            home = example.sizes[axis]
            for size, is_bound in _crossings(guard, axis, example.sizes):
                if size > limits.get(axis, size):
                    continue
                affordable = size <= _GROWTH * home or elements * size / home <= _ELEMENTS
                trial = trials.attempt({axis: size}) if affordable else None
                if trial:
                    crossings.append((guard, trial))
                elif is_bound:
                    limits[axis] = size - 1
    return crossings, limits


def refusal(guard: Guard, trial: Trial, fault: str) -> ExportError:
    return ExportError(
        f"The model takes another path at {trial}, where {fault}. A graph holds one path.\n"
        f"  {guard.place.source}   {guard.place.code}\n"
        "Make that line the same for every size, or give the axis its fixed size."
    )


def _crossings(guard: Guard, axis: str, sizes: Mapping[str, int]) -> Iterator[tuple[int, bool]]:
    """The nearest sizes that break the guard, and whether every larger one does too."""

    def holds(size: int) -> bool:
        values = {s: size if name == axis else sizes[name] for s, name in guard.axes.items()}
        return guard.condition.xreplace(values) != False  # noqa: E712 (sympy's own false)

    home = sizes[axis]
    named = [abs(int(atom)) for atom in guard.condition.atoms() if atom.is_Integer]
    candidates = {*range(1, _NEAR), *range(home, home + _NEAR), *named}
    bound = None
    if not holds(_FARTHEST) and not holds(_FARTHEST + 1):
        low, bound = home, _FARTHEST
        while bound - low > 1:
            middle = (low + bound) // 2
            low, bound = (middle, bound) if holds(middle) else (low, middle)
        candidates.add(bound)
    broken = [size for size in sorted(candidates - {0}) if not holds(size)]
    # Both sides of the example, as a test such as `2 <= n <= 8` has two.
    for size in [n for n in broken if n < home][-1:] + [n for n in broken if n > home][:1]:
        yield size, size == bound and not any(map(holds, range(size, size + _NEAR)))
