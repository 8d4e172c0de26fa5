"""What an export tells its user."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from ..runtime.bundle.manifest import Check, Manifest, Output, Site

_MOST_SITES = 24
_SLOWER_MODES = {
    "rows": "Samples run one at a time, as this model's noise or outputs do not belong to rows.",
    "single": "Rows and samples run one at a time, as this model's noise couples its rows.",
}


@dataclass(frozen=True)
class Report:
    path: Path
    manifest: Manifest
    # From the model that was exported, over every output and trial.
    largest_difference: float
    reference: str = "torch"
    notes: tuple[str, ...] = ()

    @property
    def sites(self) -> tuple[Site, ...]:
        return self.manifest.sampler.sites if self.manifest.sampler else ()

    @property
    def checks(self) -> tuple[Check, ...]:
        return self.manifest.checks

    def __str__(self) -> str:
        manifest = self.manifest
        lines = [f"Exported {self.path}"]
        lines += [f"  input   {spec}" for spec in manifest.inputs]
        lines += [f"  output  {output}{_meaning(output)}" for output in manifest.outputs]
        lines += [f"  limit   {axis} up to {most}" for axis, most in manifest.limits.items()]
        lines += ["", *self._sites()]
        if manifest.stripped:
            lines.append(f"Stripped: {', '.join(manifest.stripped)}")
            lines += ["The spread leaves out their noise."] if manifest.sampler else []
        lines += ["", "Checks:"]
        for check in self.checks:
            detail, *figures = check.detail.split("\n")
            lines.append(f"  {check.status:<8}{check.name}{f' ({detail})' if detail else ''}")
            lines += [f"{'':<12}{figure}" for figure in figures]
        source = self.reference + ", in fp32" * (manifest.precision != "fp32")
        lines.append(f"Largest difference from {source}: {self.largest_difference:.1e}")
        if not manifest.batchable:
            lines.append("Rows affect each other or have no outputs of their own: never batched.")
        lines += self.notes
        return "\n".join([*lines, "", f"Next: dropserve serve {shlex.quote(str(self.path))}"])

    def _sites(self) -> list[str]:
        if self.manifest.sampler is None:
            return [f"No uncertainty. {self.manifest.no_sampler_reason}"]
        shown = self.sites[:_MOST_SITES]
        width = max(len(site.name) for site in shown)
        lines = [f"Sites ({len(self.sites)}):"]
        lines += [
            f"  {s.name:<{width}}  {s.kind}  {_rate(s):<30}  {s.source}".rstrip() for s in shown
        ]
        if len(self.sites) > len(shown):
            lines.append(f"  and {len(self.sites) - len(shown)} more, listed in manifest.json")
        slower = _SLOWER_MODES.get(self.manifest.sampler.mode)
        return [*lines, slower] if slower else lines


def _meaning(output: Output) -> str:
    if own := output.own_variance:
        where = own.output or f"the second half of axis {own.halved_axis}"
        return f"  {output.task}, with its {own.form} in {where}"
    applied = f", {output.activation}" + " already applied" * output.activated
    return f"  {output.task}{applied if output.activation else ''}" if output.task else ""


def _rate(site: Site) -> str:
    noise = site.noise
    if noise.law == "bernoulli":
        return f"{site.operator}, p={noise.rate:.3g}"
    return f"{site.operator}, {noise.law}({noise.a:.3g}, {noise.b:.3g})"
