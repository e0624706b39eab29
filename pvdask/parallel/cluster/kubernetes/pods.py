"""What a starting cluster's Pods are doing, in words."""

from collections import Counter

from pvdask.exceptions import InputError
from pvdask.parallel.cluster.kubernetes.api import Kubernetes, Resource

_MESSAGE_LENGTH = 300


class Pods:
    """A snapshot of one DaskCluster's Pods."""

    def __init__(self, kubernetes: Kubernetes, cluster: str) -> None:
        self._kubernetes = kubernetes
        self._labels = f"dask.org/cluster-name={cluster}"
        self._pods = kubernetes.find("pods", self._labels)

    def ready_scheduler(self) -> Resource | None:
        ready = (pod for pod in self._pods if _condition(pod, "Ready").get("status") == "True")
        return next((pod for pod in ready if _component(pod) == "scheduler"), None)

    def refuse_hopeless(self) -> None:
        """Raise for what no waiting will mend. An image that fails to pull may yet arrive."""
        for pod in self._pods:
            waiting = _container(pod).get("state", {}).get("waiting", {})
            reason, message = waiting.get("reason"), waiting.get("message", "")
            if reason in ("InvalidImageName", "ErrImageNeverPull"):
                raise InputError(f"A {_component(pod)} Pod cannot start: {_state(pod)}. Correct --image.")
            if reason == "CreateContainerConfigError" and "not found" in message:
                raise InputError(
                    f"A {_component(pod)} Pod cannot start: {message}. Create it, or correct --secret."
                )

    def describe(self) -> str:
        states = [(_component(pod), _state(pod)) for pod in self._pods]
        # A Pod that a quota or a policy forbids never exists: only its Deployment knows why.
        for deployment in self._kubernetes.find("deployments", self._labels):
            if failure := _condition(deployment, "ReplicaFailure"):
                states.append((_component(deployment), f"not created ({_brief(failure)})"))
        counts = sorted(Counter(states).items())
        return (
            "; ".join(f"{count} {component} {state}" for (component, state), count in counts) or "none exist"
        )


def _component(resource: Resource) -> str:
    return resource["metadata"]["labels"].get("dask.org/component", "other")


def _condition(resource: Resource, kind: str) -> Resource:
    return next((found for found in resource["status"].get("conditions", []) if found["type"] == kind), {})


def _container(pod: Resource) -> Resource:
    return next(iter(pod["status"].get("containerStatuses", [])), {})


def _state(pod: Resource) -> str:
    container, scheduling = _container(pod), _condition(pod, "PodScheduled")
    if ended := container.get("lastState", {}).get("terminated"):
        return f"restarting after exit status {ended['exitCode']} ({_brief(ended)})"
    if waiting := container.get("state", {}).get("waiting"):
        return f"waiting ({_brief(waiting)})"
    if scheduling.get("status") == "False":
        return f"Pending ({_brief(scheduling)})"
    return pod["status"]["phase"]


def _brief(status: Resource) -> str:
    """Its end, since a crashed container's message is its log."""
    message = " ".join(status.get("message", "").split())[-_MESSAGE_LENGTH:]
    return ": ".join(filter(None, [status.get("reason"), message]))
