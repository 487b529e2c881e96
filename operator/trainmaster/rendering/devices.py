"""Finds a job's GPUs, however it asks for them: by type, profile, resource name or DRA claim."""

import re
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.placement import Gpu
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.site import GPU_RESOURCE, ClusterDefaults, SiteCard
from trainmaster.api.spec import Spec
from trainmaster.api.units import amount
from trainmaster.rendering.containers import trainer_in
from trainmaster.rendering.merge import merge
from trainmaster.rendering.namespace import Namespace

_MIG_PREFIX = "nvidia.com/mig-"
_MIG_PROFILE = re.compile(r"(?:\dc\.)?\dg\.(\d{1,3})gb(?:[.+-][a-z.]+)?")
_MIG_USABLE = 0.93  # of the size in its name, in GiB; a 1g.5gb slice has 4.75
_CLAIM_KINDS = {"resourceClaimTemplateName": "ResourceClaimTemplate", "resourceClaimName": "ResourceClaim"}
_MOST_PER_POD = 72


@dataclass(frozen=True)
class Devices:
    spec: Spec  # with resources.gpu as the planner and the trainer know it: a type or a size, and no profile
    resource: str | None = None  # what the pod asks for; None without GPUs, or if a claim brings them
    card: SiteCard | None = None


def stated_template(spec: Spec, site: ClusterDefaults) -> Json:
    return merge(site.pod_template.stated(), spec.pod_template.stated())


def device_claims(spec: Spec, site: ClusterDefaults) -> list[tuple[str, str]]:
    """The kind and name of each DRA claim that the trainer's container uses."""
    pod = stated_template(spec, site).get("spec", {})
    used = {claim["name"] for claim in trainer_in(pod).get("resources", {}).get("claims", ())}
    claims = (claim for claim in pod.get("resourceClaims", ()) if claim["name"] in used)
    return [(kind, str(claim[key])) for claim in claims for key, kind in _CLAIM_KINDS.items() if key in claim]


def find_devices(spec: Spec, namespace: Namespace) -> Devices:
    gpu, cards = spec.resources.gpu, namespace.site.cards
    card = _card_of(gpu, cards) if gpu else None
    resource: str | None = card.resource if card else GPU_RESOURCE
    count = gpu.per_node if gpu else 0
    if claimed := _claimed(spec, namespace):
        if gpu and "per_node" in gpu.model_fields_set and count != claimed:
            raise _invalid(f"gpu.perNode: it is {count}, but the pod's claims bring {claimed}. Make them agree.")
        resource, count = None, claimed
    elif named := _named_in_extra(spec, cards):
        resource, count = named, count or int(amount(spec.resources.extra[named]))
        card = card or _card_with_resource(named, cards)
    if not count:
        return Devices(spec)
    if count > _MOST_PER_POD:
        raise _invalid(f"gpu: a pod takes at most {_MOST_PER_POD} GPUs, not {count}. Use more nodes.")
    if resource and resource.startswith(_MIG_PREFIX) and count > 1:
        raise _invalid(f"gpu: NCCL cannot join {count} MIG slices in a pod. Ask for one larger slice, or whole cards.")
    changes: Json = {} if gpu and count == gpu.per_node else {"perNode": count}
    if card and card.memory is not None and not (gpu and gpu.memory):
        changes["memory"] = card.memory
    if changes or (gpu and gpu.profile):
        stated = {key: value for key, value in (gpu.stated() if gpu else {}).items() if key != "profile"}
        resources = spec.resources.model_copy(update={"gpu": Gpu.model_validate(stated | changes)})
        spec = spec.model_copy(update={"resources": resources})
    return Devices(spec, resource, card)


def _invalid(problem: str) -> Failure:
    return Failure(Reason.INVALID_SPEC, f"spec.resources.{problem}")


def _card_of(gpu: Gpu, cards: dict[str, SiteCard]) -> SiteCard | None:
    if not gpu.profile:
        return cards.get(gpu.type or "")
    if card := cards.get(gpu.profile) or _mig_slice(gpu.profile.removeprefix("mig-")):
        return card
    raise _invalid(
        f"gpu.profile: {gpu.profile} is no MIG profile, such as 3g.40gb, and no card of the chart's jobs.cards, "
        f"which has: {', '.join(cards) or 'none'}."
    )


def _mig_slice(profile: str) -> SiteCard | None:
    if match := _MIG_PROFILE.fullmatch(profile):
        memory = f"{int(int(match[1]) * 1024 * _MIG_USABLE)}Mi"
        return SiteCard(memory=memory, resource=_MIG_PREFIX + profile.replace("+", "."))
    return None


def _named_in_extra(spec: Spec, cards: dict[str, SiteCard]) -> str | None:
    known = {card.resource for card in cards.values()} | {GPU_RESOURCE, f"{GPU_RESOURCE}.shared"}
    asked = (name for name, size in spec.resources.extra.items() if amount(size) >= 1)
    return next((name for name in asked if name in known or name.startswith(_MIG_PREFIX)), None)


def _card_with_resource(resource: str, cards: dict[str, SiteCard]) -> SiteCard | None:
    if resource == GPU_RESOURCE:
        return None  # any card has this name
    own = next((card for card in cards.values() if card.resource == resource), None)
    return own or _mig_slice(resource.removeprefix(_MIG_PREFIX))


def _claimed(spec: Spec, namespace: Namespace) -> int:
    """A claim may be for a network card. Where it cannot be read, the spec and the claim's name must tell."""
    claims, gpu = device_claims(spec, namespace.site), spec.resources.gpu
    if all(claim in namespace.claimed_gpus for claim in claims):
        return sum(namespace.claimed_gpus[claim] or 0 for claim in claims)
    return gpu.per_node if gpu else int(any("gpu" in name for _, name in claims))
