"""The running pods that --pods selects, as kubectl lists them."""

import msgspec

from gpucheck.inputs.asking import output_of
from gpucheck.model.errors import InputError
from gpucheck.model.hostfile import HostEntry
from gpucheck.model.hostnames import expand
from gpucheck.model.options import Route


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    deletion_timestamp: str | None = None


class _Spec(msgspec.Struct, rename="camel"):
    node_name: str | None = None


class _Status(msgspec.Struct):
    phase: str = "Unknown"


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status


class _Pods(msgspec.Struct):
    items: list[_Pod]


def read_pods(selector: str, namespace: str | None) -> tuple[list[HostEntry], Route]:
    if not selector.strip():
        raise InputError("--pods takes a label selector, such as app=trainer")
    kubectl = ["kubectl", *([f"--namespace={namespace}"] if namespace else [])]
    try:
        listing = output_of(*kubectl, "get", "pods", f"--selector={selector}", "--output=json")
        pods = msgspec.json.decode(listing, type=_Pods).items
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"--pods: kubectl cannot list the pods: {error}") from None
    # A pod that should be running and is not stays in the list, so that it is reported.
    wanted = [
        pod
        for pod in pods
        if pod.status.phase not in ("Succeeded", "Failed") and not pod.metadata.deletion_timestamp
    ]
    if not any(pod.status.phase == "Running" for pod in wanted):
        where = f"namespace {namespace}" if namespace else "kubectl's current namespace"
        raise InputError(f"--pods {selector}: no running pod in {where} matches")
    entries = [
        HostEntry(name, node=pod.spec.node_name)
        for pod in wanted
        for name in expand(pod.metadata.name)
    ]
    return entries, Route([*kubectl, "exec", "-i", "{host}", "--"])
