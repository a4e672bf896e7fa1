"""Decides each fact of a run. A flag decides alone; whatever else the run left has to agree."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from onnxferry.errors import InputError
from onnxferry.lbann.facts import ASSUMED, LBANN_DEFAULT, Fact
from onnxferry.lbann.model import releases
from onnxferry.lbann.model.devices import CPU_ONLY, needs_gpu
from onnxferry.lbann.model.folder import RunFiles
from onnxferry.lbann.model.network import DTYPES, Device, Network
from onnxferry.lbann.model.releases import Span
from onnxferry.lbann.weights import Snapshot

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DATA_TYPES = {dtype.itemsize: dtype for dtype in DTYPES.values()}
_TO_LBANN = "to-lbann's comment"
# How the names end that LBANN gives to the first weights of the commonest layers.
_OWN = ("linearity_weights", "kernel", "scale", "weights")


class ContradictionError(InputError):
    """Two things that a run left cannot both be true of it."""


@dataclass(frozen=True)
class _Claim(Generic[T]):
    value: T
    source: str
    # For a refusal: where it stands and what it says, as a clause.
    text: str


def _agreed(claims: Sequence[_Claim[T]], files: RunFiles, remedy: str) -> Fact[T] | None:
    if not claims:
        return None
    if other := next((claim for claim in claims if claim.value != claims[0].value), None):
        raise contradiction(claims[0].text, other.text, files, remedy)
    return Fact(claims[0].value, " and ".join(dict.fromkeys(claim.source for claim in claims)))


def contradiction(one: str, other: str, files: RunFiles, remedy: str) -> ContradictionError:
    folder = files.model_file.parent
    return ContradictionError(f"{folder}: the run's files contradict each other: {one}, but {other}. {remedy}")


def release_of(files: RunFiles, snapshot: Snapshot | None, flag: str | None) -> Fact[Span]:
    file, syntax = files.model_file.name, releases.span_of(files.experiment)
    if flag is not None:
        stated = releases.release_span(flag)
        if syntax.is_possible and not (syntax & stated).is_possible:
            logger.warning(f"{files.model_file} has syntax that LBANN {flag} does not read. Its meanings are used.")
        return Fact(stated, "--lbann-version")
    remedy = "Give the release that trained the weights with --lbann-version."
    layout = releases.span_of_releases(*snapshot.releases) if snapshot else Span()
    versions = [
        _Claim(launch.version, launch.source, f"{launch.place} shows LBANN {launch.version}")
        for launch in files.launches
        if launch.version in releases.RELEASES
    ]
    if (version := _agreed(versions, files, remedy)) and version.value:
        span = releases.span_of_version(version.value)
        bounds = [(syntax, f"{file} has the syntax of {syntax}")] if syntax.is_possible else []
        bounds += [(layout, f"the weights are stored as by {layout}")]
        for bound, text in bounds:
            if not (span & bound).is_possible:
                raise contradiction(versions[0].text, text, files, remedy)
            span &= bound
        # Builds from between two releases report the number of one of them, and may name their commit.
        release = span & releases.release_span(version.value)
        is_release = release.is_possible and not any(launch.is_development_build for launch in files.launches)
        return Fact(release if is_release else span, version.source)
    if files.experiment.written_by_to_lbann and (written := syntax & Span(releases.RELEASES["0.104"])).is_possible:
        syntax = written
    if (syntax & layout).is_possible:
        shown = [name for name, span in ((file, syntax), ("the stored weights", layout)) if span != Span()]
        return Fact(syntax & layout, " and ".join(shown) or ASSUMED)
    if syntax.is_possible:
        # The file was rewritten for another release than the one that trained. That matters where a meaning changed.
        either = Span(min(syntax.start, layout.start), max(syntax.end, layout.end))
        return Fact(either, f"{file} ({syntax}) and the stored weights ({layout})")
    return Fact(syntax, file)


def device_of(files: RunFiles, network: Network, snapshot: Snapshot | None, flag: Device | None) -> Fact[Device]:
    if flag is not None:
        return Fact(flag, "--device")
    file = files.model_file.name
    claims: list[_Claim[Device]] = []
    if network.cpu_only:
        claims.append(_Claim("cpu", file, f"{file} sets disable_cuda"))
    for launch in files.launches:
        if launch.flag("disable_cuda"):
            claims.append(_Claim("cpu", launch.source, f"{launch.place} has --disable_cuda"))
        if launch.device:
            claims.append(_Claim(launch.device, launch.source, f"{launch.place} shows a {launch.device.upper()} run"))
    if snapshot and (device := _device_of_checkpoint(network, snapshot)):
        claims.append(_Claim(device, "the checkpoint", f"{snapshot.label} holds matrices of a {device.upper()}"))
    if fact := _agreed(claims, files, "Say what trained the weights with --device cpu or --device gpu."):
        return fact
    # LBANN stops at a layer that its device lacks, so a model that ran has none. oneDNN adds these two to a CPU.
    free = [layer for layer in network.order if not layer.pinned_to_cpu]
    cpu = next((layer for layer in free if layer.kind in CPU_ONLY), None)
    gpu = next((x for x in free if needs_gpu(x.kind, x.params) and x.kind not in ("gru", "softmax")), None)
    if cpu and not gpu:
        return Fact("cpu", f"layer {cpu.name!r}, which only a CPU runs")
    if gpu and not cpu:
        return Fact("gpu", f"layer {gpu.name!r}, which only a GPU runs")
    # `to-lbann` pins each layer that is to follow a CPU.
    return Fact("gpu", _TO_LBANN if files.experiment.written_by_to_lbann else ASSUMED)


def _device_of_checkpoint(network: Network, snapshot: Snapshot) -> Device | None:
    devices = snapshot.store.devices()
    if not devices or "gpu" in devices.values():
        return "gpu" if devices else None
    # On a GPU machine too, the weights of a pinned layer stay on the CPU.
    owners = [
        layer for layer in network.order if layer.weights or any(f"{layer.name}_{end}" in devices for end in _OWN)
    ]
    pinned = {name for layer in owners if layer.pinned_to_cpu for name in layer.weights}
    return "cpu" if any(not layer.pinned_to_cpu and pinned.isdisjoint(layer.weights) for layer in owners) else None


def in_place_of(files: RunFiles, release: Fact[Span], no_inplace: bool) -> Fact[bool] | None:
    """None where the release decides."""
    if no_inplace:
        return Fact(False, "--no-inplace")
    claims: list[_Claim[bool]] = []
    for launch in files.launches:
        if launch.flag("no_inplace"):
            claims.append(_Claim(False, launch.source, f"{launch.place} has --no_inplace"))
        elif launch.no_inplace_variable:
            claims.append(_Claim(False, launch.source, f"{launch.place} sets LBANN_NO_INPLACE"))
        if launch.describes_in_place:
            claims.append(_Claim(True, launch.source, f"{launch.place} lists layers that ran in place"))
    remedy = "If the weights were trained so, add --no-inplace. Else correct or remove the file that is out of date."
    flagged = [launch for launch in files.launches if launch.flag("no_inplace")]
    plain = [launch for launch in files.launches if launch.flags and launch.version and not launch.flag("no_inplace")]
    # What LBANN itself recorded is the whole command line, so there the lack of a flag counts too.
    if flagged and plain and not any(launch.no_inplace_variable for launch in files.launches):
        raise contradiction(claims[0].text, f"the command line in {plain[0].place} does not", files, remedy)
    if fact := _agreed(claims, files, remedy):
        return fact
    described = [launch for launch in files.launches if launch.describes_in_place is False]
    if described and release.value.is_after(releases.IN_PLACE_LAYERS) is not False:
        return Fact(False, described[-1].source)
    return None


def default_in_place(release: Span) -> Fact[bool]:
    runs_in_place = release.is_after(releases.IN_PLACE_LAYERS)
    return Fact(bool(runs_in_place), ASSUMED if runs_in_place is None else LBANN_DEFAULT)


def data_type_of(files: RunFiles, release: Span) -> Fact[np.dtype[Any]]:
    default = Fact(_DATA_TYPES[4], LBANN_DEFAULT)
    # In between, a layer without a type computed in float whatever LBANN was built for.
    if release.is_after(releases.LAYER_DATATYPES) and release.is_after(releases.DATATYPES_RENUMBERED) is False:
        return default
    claims = [
        _Claim(_DATA_TYPES[size], launch.source, f"{launch.place} shows a build for {_DATA_TYPES[size].name}")
        for launch in files.launches
        if (size := launch.datatype_size or 0) in _DATA_TYPES
    ]
    return _agreed(claims, files, "Remove the report of the run that the weights are not from.") or default
